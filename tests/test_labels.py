"""Labels in every encoding are decoded rightly, or refused by name."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from dataset_helpers import PAIRS, by_name, load, save, total
from helpers import geotiff
from PIL import Image

from bctd_nb import detect, evaluate, open_dataset, prepare
from bctd_nb.cli import main
from bctd_nb.data.pairs import DEMOLISHED, UNKNOWN, colour_change, untyped
from bctd_nb.data.rasters import read_raster, write_raster
from bctd_nb.errors import InputError

MASKS = {
    "0/1": lambda mask: mask,
    "0/255": lambda mask: mask * np.uint8(255),
    "1-bit": lambda mask: Image.fromarray(mask > 0),
    "palette": lambda mask: Image.fromarray(mask * np.uint8(255)).quantize(2),
    "RGB": lambda mask: np.dstack([mask * np.uint8(255)] * 3),
    "RGB 0/1": lambda mask: np.dstack([mask] * 3),
    "dark red": lambda mask: colour_change(mask, {1: (128, 0, 0)}),
    "dark red palette": lambda mask: Image.fromarray(colour_change(mask, {1: (128, 0, 0)})).quantize(2),
    "blue": lambda mask: colour_change(mask, {1: (0, 0, 255)}),
    "16-bit": lambda mask: mask * np.uint16(65535),
}


@pytest.mark.parametrize("encoding", MASKS)
def test_every_mask_encoding_gives_the_same_labels(encoding):
    save(lambda pair: MASKS[encoding](np.uint8(pair.change > 0)))
    assert load().info.task == "binary"
    assert all(
        (ours.change == (pair.change > 0)).all() for ours, pair in zip(by_name(load()), PAIRS, strict=True)
    )


def with_palette(change):
    """Class values under a labelling tool's default palette: 1 is dark red, and 2 dark green."""
    picture = Image.fromarray(change).convert("P")
    picture.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    return picture


DOUBTFUL = {
    "1/2": (lambda change: untyped(change) + 1, "more 1s than 0s", "1=unchanged,2=changed"),
    "1/2/3": (lambda change: change + 1, "more 1s than 0s", {1: "unchanged", 2: "new", 3: "demolished"}),
    "1/255": (
        lambda change: np.where(change, 255, np.uint8(1)),
        "more 1s than 0s",
        "1=unchanged,255=changed",
    ),
    "0/10/20": (lambda change: change * 10, "holds the value", "10=new, 20=demolished"),
    "red": (lambda change: colour_change(untyped(change), {1: (255, 0, 0)}), "is red", "#ff0000=changed"),
    "palette by value": (with_palette, "dark red", "1=new,2=demolished"),
    "palette by colour": (with_palette, "dark red", "#800000=new,#008000=demolished"),
}


@pytest.mark.parametrize("encoding", DOUBTFUL)
def test_doubtful_labels_are_refused_until_their_classes_are_given(encoding):
    encode, message, classes = DOUBTFUL[encoding]
    save(lambda pair: encode(pair.change))
    with pytest.raises(InputError, match=rf"town-\d\.png.*{message}"):
        load()
    dataset = load(classes=classes)
    assert (dataset.info.task == "type") == ("new" in str(classes))
    for ours, pair in zip(by_name(dataset), PAIRS, strict=True):
        assert np.array_equal(
            ours.change, pair.change if dataset.info.task == "type" else untyped(pair.change)
        )


def test_classes_on_the_command_line(capsys):
    save(lambda pair: pair.change + 1)
    command = ["prepare", "folders", "--name", "mine", "--source", "tiles", "--classes"]
    assert main([*command, "1=unchanged,2=new"]) == 1
    assert "holds 3, which --classes does not list" in capsys.readouterr().err
    assert main([*command, "1=unchanged,2=new,3=unknown"]) == 0
    for ours, pair in zip(by_name(open_dataset("mine")), PAIRS, strict=True):
        assert np.array_equal(ours.change, np.where(pair.change == DEMOLISHED, UNKNOWN, pair.change))
    with pytest.raises(InputError, match="already decoded"):
        open_dataset("mine", classes="1=changed")


def test_red_labels_are_demolitions_if_the_task_says_so():
    save(lambda pair: colour_change(untyped(pair.change) * 2))
    dataset = prepare("folders", "lost", source="tiles", task="type")
    assert total(dataset, "demolished") == sum(np.count_nonzero(pair.change) for pair in PAIRS)


@pytest.mark.parametrize(
    ("changed", "nodata", "dtype"),
    [(1, 255, "uint8"), (1, 9, "uint8"), (255, 0, "uint8"), (1, -9999, "int16")],
)
def test_declared_nodata_is_unknown_unless_it_is_zero(changed, nodata, dtype):
    save(place="{split}/{part}/{name}.tif")
    for pair in PAIRS:
        label = np.where(pair.change, changed, 0).astype(dtype)
        label[:10] = nodata
        write_raster(Path(f"tiles/{pair.split}/label/{pair.name}.tif"), label, nodata=nodata)
    for ours, pair in zip(by_name(load()), PAIRS, strict=True):
        assert (ours.change[:10] == (UNKNOWN if nodata else 0)).all()
        assert np.array_equal(ours.change[10:], untyped(pair.change)[10:])


def test_evaluate_ignores_a_reference_s_nodata(town):
    before, after, _ = town.save(Path())
    detect(before, after, "out", progress=False)
    found = untyped(read_raster("out/change.tif")[..., 0]) == 1
    reference = np.zeros_like(town.pair.change)
    reference[:220] = 255

    def counts(nodata):
        scores = evaluate("out", geotiff("reference.tif", reference, nodata=nodata))
        return scores.loc[("pixels (pooled)", "change"), ["tp", "fp", "fn"]].tolist()

    assert found[:220].any() and found[220:].any()
    assert counts(nodata=255) == [0, found[220:].sum(), 0]
    assert counts(nodata=0) == [found[:220].sum(), found[220:].sum(), (~found[:220]).sum()]


def torchgeo_samples(masks):
    images = [np.stack([pair.before, pair.after]).transpose(0, 3, 1, 2) for pair in PAIRS]
    return [
        {"image": torch.tensor(image).float(), "mask": torch.tensor(mask).long()}
        for image, mask in zip(images, masks, strict=True)
    ]


def test_a_torchgeo_mask_of_0_1_255_keeps_its_change():
    masks = [untyped(pair.change) for pair in PAIRS]
    masks[0][:20] = 255
    masks[1] = np.where(masks[1], np.uint8(255), 0)  # this one has nothing but ground to ignore
    for ours, mask in zip(open_dataset(torchgeo_samples(masks)), masks, strict=True):
        assert np.array_equal(ours.change, mask)


def test_a_torchgeo_class_map_needs_its_classes():
    samples = torchgeo_samples([pair.change for pair in PAIRS])
    with pytest.raises(InputError, match="hold the value 2"):
        open_dataset(samples)
    dataset = open_dataset({"train": samples[:3], "test": samples[3:]}, classes="1=new,2=demolished")
    assert Counter(pair.split for pair in dataset) == {"train": 2, "val": 1, "test": 1}
    assert all(np.array_equal(ours.change, pair.change) for ours, pair in zip(dataset, PAIRS, strict=True))
