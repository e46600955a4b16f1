import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage
from sklearn.metrics import f1_score

from bctd_nb.data.geo.grids import PICTURE, Grid
from bctd_nb.data.geo.tracing import Tracer
from bctd_nb.data.labels import decode_typed
from bctd_nb.data.pairs import Pair, colour_change, implied_footprints, reverse
from bctd_nb.data.sampling.augment import Augmentation, augment
from bctd_nb.data.splits import deal
from bctd_nb.experiments.records import decode_masks, encode_masks
from bctd_nb.training.metrics import count_pixels, scores

LABELS = arrays(np.uint8, (6, 6), elements=st.sampled_from([0, 1, 2, 3, 255]), fill=st.nothing())
IMAGE = np.zeros((6, 6, 3), np.uint8)


@given(LABELS, st.integers(0, 999))
def test_augmentation_keeps_labels_and_footprints_together(change, seed):
    view = augment(
        Pair("", IMAGE, IMAGE, change, *implied_footprints(change)),
        Augmentation(),
        "type",
        np.random.default_rng(seed),
    )
    assert np.array_equal(implied_footprints(view.change), view.footprints)


@given(LABELS, LABELS)
def test_scores_agree_with_scikit_learn_and_swap_under_reversal(predicted, actual):
    counts, known = count_pixels(predicted, actual, 2), (predicted != 255) & (actual != 255)
    if counts[0].any():
        assert scores(counts[None])[0, 1] == pytest.approx(
            100 * f1_score(actual[known] & 1, predicted[known] & 1)
        )
    swapped = (reverse(Pair("", IMAGE, IMAGE, labels)).change for labels in (predicted, actual))
    assert (count_pixels(*swapped, 2) == counts[::-1]).all()


@given(LABELS)
def test_labels_survive_colours_and_records(change):
    assert (decode_typed(colour_change(change), "") == change).all()
    assert (decode_masks(encode_masks([change[:2], change]))[1] == change).all()


@given(arrays(bool, (12, 12), fill=st.nothing()), st.integers(1, 12))
def test_tracing_does_not_depend_on_the_blocks(mask, side):
    tracer = Tracer()
    for window in Grid(None, PICTURE, 12, 12).windows(side):
        tracer.add(mask[window.toslices()], window)
    outlines = list(tracer.finish().outlines)
    assert sorted(shapely.area(outlines)) == sorted(np.bincount(ndimage.label(mask)[0].ravel())[1:])
    assert shapely.is_valid(outlines).all()
    assert np.array_equal(
        shapely.contains_xy(shapely.union_all(outlines), *np.indices(mask.shape)[::-1] + 0.5), mask
    )


@given(
    st.lists(st.sampled_from("abcdefgh"), min_size=3).filter(lambda places: len(set(places)) > 2),
    st.integers(0, 99),
)
def test_every_split_is_filled_and_no_place_is_divided(places, seed):
    splits = deal(places, seed)
    assert set(splits) == {"train", "val", "test"} and len(set(zip(places, splits, strict=True))) == len(
        set(places)
    )


@given(
    st.lists(st.tuples(st.sampled_from("abcdefghijkl"), st.sampled_from([0, 0, 0, 1, 900]))),
    st.integers(0, 99),
)
def test_change_reaches_every_split_that_it_can(tiles, seed):
    places, changes = zip(*tiles, ("x", 0), ("y", 400), ("z", 2), strict=True)
    splits = deal(places, seed, changes=changes)
    changed = {(place, split) for place, split, amount in zip(places, splits, changes, strict=True) if amount}
    assert {split for _, split in changed} == set(["train", "val", "test"][: len(changed)])
    assert len(set(zip(places, splits, strict=True))) == len(set(places))
