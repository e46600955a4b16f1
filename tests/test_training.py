import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT

from bctd_nb import create_model, load_model, open_dataset
from bctd_nb.data.packed import DatasetInfo, pack
from bctd_nb.data.pairs import DEMOLISHED, REVERSED, UNKNOWN, Pair
from bctd_nb.errors import InputError
from bctd_nb.experiments.labels import labels_file, load_labels
from bctd_nb.experiments.records import decode_masks, load_records
from bctd_nb.experiments.runs import train_run
from bctd_nb.experiments.specs import RunSpec
from bctd_nb.training import objectives
from bctd_nb.training.fit import Execution, fit
from bctd_nb.training.metrics import count_pixels, scores
from bctd_nb.training.module import RecipeModule, training_crops
from bctd_nb.training.recipe import Recipe
from bctd_nb.training.tile_counts import count_tiles

QUIET = Execution(progress=False)
SHORT = Recipe(epochs=2, steps=2, crop=64, batch_size=4)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return open_dataset("synthetic", Path(), tmp_path_factory.mktemp("packed"))


def test_the_best_validation_epoch_is_kept(dataset, monkeypatch):
    model, seen, verdicts = create_model("snunet", width=4), [], iter([10, 90, 50])

    def scripted(candidate, *_):
        seen.append(candidate.classifier.weight.detach().clone())
        return np.array([[[hits := next(verdicts), 100 - hits, 0]]])

    monkeypatch.setattr("bctd_nb.training.module.validation_counts", scripted)
    fit(model, dataset, replace(SHORT, epochs=3), Path("run"), execution=QUIET)
    assert torch.equal(model.classifier.weight, seen[1]) and not torch.equal(seen[1], seen[2])


def test_weight_averaging_keeps_the_running_mean(dataset, monkeypatch):
    model, seen, update = create_model("snunet", width=4), [], RecipeModule.on_train_batch_end

    def watched(module, *step):
        seen.append(module.model.classifier.weight.detach().clone())
        update(module, *step)

    monkeypatch.setattr(RecipeModule, "on_train_batch_end", watched)
    fit(model, dataset, replace(SHORT, weight_averaging=0.5, select_by="last"), Path("run"), execution=QUIET)
    torch.testing.assert_close(model.classifier.weight, (seen[0] + seen[1]) / 8 + seen[2] / 4 + seen[3] / 2)
    assert not torch.allclose(model.classifier.weight, seen[3])


def test_a_trial_s_record_holds_no_test_tile(dataset):
    spec = RunSpec("synthetic", "snunet", {"width": 4}, replace(SHORT, score_on="val"))
    record = train_run(spec, dataset, Path("runs"), Path("work"), progress=False)
    assert {name.split("@")[0] for name in record.test["names"]} == {
        pair.name for pair in dataset.split("val")
    }


def test_a_loss_that_is_not_finite_stops_the_run(dataset, monkeypatch):
    monkeypatch.setitem(objectives.OBJECTIVES, "every_output", lambda output, batch: output.change.sum() / 0)
    with pytest.raises(InputError, match=r"loss became .* step 0"):
        train_run(
            RunSpec("synthetic", "snunet", {"width": 4}, SHORT),
            dataset,
            Path("runs"),
            Path("work"),
            progress=False,
        )
    assert not Path("runs").exists()


def test_background_never_counts():
    actual = np.zeros((100, 100), np.uint8)
    actual[0, 0] = 1
    assert scores(count_pixels(0 * actual, actual, 2)[None])[-1].tolist() == [0, 0, 0, 0]


def test_without_reversal_a_reversed_dataset_trains_in_the_true_order():
    image = np.zeros((32, 32, 3), np.uint8)
    pairs = [Pair(f"tile{REVERSED}", image, image, np.full((32, 32), DEMOLISHED, np.uint8))]
    crops = training_crops(
        pack(pairs, DatasetInfo("One"), Path("packed")), Recipe(reversal=False, crop=32), 0
    )
    assert {int(crops[index].change.max()) for index in range(10)} == {1}


def test_pasting_also_applies_to_synthesised_crops(dataset):
    def changed(paste):
        crops = training_crops(dataset, Recipe(synthesis=True, crop=96, paste=paste), 0)
        return sum(np.count_nonzero(crops[index].change % 255) for index in range(24))

    assert changed(1.0) > 1.2 * changed(0.0)


def test_two_processes_count_every_tile_once(dataset):
    # Three validation tiles: a padded sampler would count one of them twice.
    pairs = [replace(pair, split="val") if index == 0 else pair for index, pair in enumerate(dataset)]
    odd = pack(pairs, dataset.info, Path("packed"))
    spec = RunSpec(
        "odd",
        "bctdnet",
        {"encoder": "cnn", "width": 16},
        replace(SHORT, epochs=1, steps=30, learning_rate=0.01, change_bias=1.0),
    )
    record = train_run(spec, odd, Path("runs"), Path("work"), devices=2, progress=False)

    model = load_model(f"work/{record.key}/model.safetensors")
    assert (
        0
        < record.val_f1
        == pytest.approx(scores(np.array(count_tiles(model, odd.split("val")).counts))[-1, 1], abs=0.05)
    )
    assert len(set(record.test["names"])) == len(record.test["names"]) == 4
    assert record.counts[:, 0, ::2].sum() == odd.statistics()["test"]["new"]


def test_models_and_training_need_no_gis_or_jupyter(dataset):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["rasterio", "geopandas", "shapely", "papermill", "IPython", "nbformat"]))
from pathlib import Path
from bctd_nb import create_model
from bctd_nb.data.packed import open_packed
from bctd_nb.training.fit import fit
from bctd_nb.training.recipe import Recipe
dataset = open_packed(Path({json.dumps(str(dataset.path.parent))}))
assert fit(create_model("bctdnet_s"), dataset, Recipe(epochs=1, steps=1, crop=64), Path("run"))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("record", load_records(ROOT / "results/runs"), ids=lambda record: record.key)
def test_committed_records_are_current_and_whole(record):
    """Fails if a default or a revision changes under a committed record."""
    assert RunSpec(**record.spec).key(record.dataset["fingerprint"]) == record.key
    masks = decode_masks(record.test["masks"])
    assert len(masks) == len(record.counts) == len(record.test["blocks"])
    labels = load_labels(labels_file(ROOT / "results/runs", record.dataset["fingerprint"]))
    tiles = labels.tiles(record.split, record.test["names"], record.tile, record.dataset["task"])
    known = [mask[tile.change != UNKNOWN] for mask, tile in zip(masks, tiles, strict=True)]
    for bit in range(record.counts.shape[1]):
        predicted = [np.count_nonzero(mask >> bit & 1) for mask in known]
        assert predicted == record.counts[:, bit, :2].sum(1).tolist()
