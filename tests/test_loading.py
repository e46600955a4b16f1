"""Datasets in a user's own PyTorch code."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from dataset_helpers import PAIRS, load, save
from helpers import ROOT
from torch.utils.data import ConcatDataset, DataLoader, Subset

from bctd_nb import detect
from bctd_nb.data.pairs import UNKNOWN
from bctd_nb.data.sampling.augment import Augmentation
from bctd_nb.data.town import make_town, save_tiles
from bctd_nb.errors import InputError
from bctd_nb.models.cards import read_card


@pytest.fixture
def dataset():
    save()
    return load()


@pytest.mark.filterwarnings("error:.*not writable")
@pytest.mark.parametrize(
    "view",
    [
        lambda data: data,
        lambda data: data.split("train"),
        lambda data: ConcatDataset([Subset(data, [1, 0]), data]),
    ],
    ids=["whole", "split", "wrapped"],
)
def test_a_plain_dataloader_batches_pairs(view, dataset):
    pairs = view(dataset)
    batch = next(iter(DataLoader(pairs, batch_size=2)))
    assert batch.before.shape == (2, 3, 160, 160) and batch.change.shape == (2, 160, 160)
    assert np.array_equal(batch.after[1].permute(1, 2, 0), pairs[1].after)
    assert np.array_equal(batch.change[1], pairs[1].change)


def test_batching_needs_no_import_and_works_in_fresh_loader_processes():
    save()
    code = """
from bctd_nb import open_dataset
dataset = open_dataset("tiles")
from torch.utils.data import DataLoader
loader = DataLoader(dataset, 3, num_workers=1, multiprocessing_context="spawn")
print([len(batch.change) for batch in loader])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[3, 1]"


def test_pairs_of_different_sizes_are_batched_as_tiles():
    towns = [make_town(0, 160).pair, make_town(1, 200).pair]
    save_tiles(towns, Path("tiles"))
    dataset = load()
    with pytest.raises(InputError, match=r"\(160, 160\) and \(200, 200\) pixels .* dataset\.tiles"):
        next(iter(DataLoader(dataset, batch_size=2)))
    (batch,) = DataLoader(dataset.tiles(128), batch_size=8)
    known = batch.change[batch.change != UNKNOWN]
    assert np.array_equal(
        np.bincount(known), np.bincount(np.concatenate([town.change.ravel() for town in towns]))
    )


def test_crops_differ_between_epochs_and_repeat_with_the_seed(dataset):
    loader = DataLoader(dataset.split("train").crops(64), batch_size=32)

    def epochs(seed):
        torch.manual_seed(seed)
        return [batch.before for _ in range(2) for batch in loader]

    first, second = epochs(0)
    assert first.shape == (13, 3, 64, 64)  # which covers two pairs of 160 px once
    assert not torch.equal(first, second) and torch.equal(epochs(0)[1], second)


def test_crops_take_the_users_options(dataset):
    plain = Augmentation(turns=False, reversal=False, colour=0, noise=0)
    crops = list(dataset.split("train").crops(160, count=4, augmentation=plain))
    assert all(np.array_equal(crop.after, PAIRS[index % 2].after) for index, crop in enumerate(crops))
    assert len(crops) == 4
    with pytest.raises(InputError, match="change_bias is 70"):
        dataset.crops(64, change_bias=70)


def test_the_manual_s_code_ends_in_weights_that_detect_takes(files):
    page = (ROOT / "docs/pytorch.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert read_card("mine.safetensors").gsd == 0.5
    assert (
        detect(*files[:2], "out", weights="mine.safetensors", progress=False).summary["unobserved_share"] == 0
    )
