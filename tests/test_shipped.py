"""The weights that come with the package, and the notebook that makes them."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from helpers import ROOT, disagreement, geotiff, labels_of, summary_of
from paper_helpers import run_in_process

from bctd_nb import find_buildings, load_model, prepare
from bctd_nb.data.pairs import colour_change
from bctd_nb.data.rasters import read_raster, write_raster
from bctd_nb.data.town import TRANSFORM, make_town
from bctd_nb.files import content_hash
from bctd_nb.inference.engines import choose_weights
from bctd_nb.models.cards import WEIGHTS_FOLDER, weights_path
from bctd_nb.models.checkpoints import save_model


def test_the_card_measures_the_files_that_ship():
    card = json.loads((ROOT / "results/model_card.json").read_bytes())
    assert card["bctdnet_s"]["sha256"] == content_hash(WEIGHTS_FOLDER / "bctdnet_s.onnx")
    for name in ("accurate", "bctdnet"):
        assert card[name]["sha256"] == content_hash(weights_path(name))
    assert choose_weights(None).suffix == ".onnx"  # so it was exported from this checkpoint
    assert sum(path.stat().st_size for path in WEIGHTS_FOLDER.iterdir()) < 40e6


@pytest.mark.parametrize("name", ["bctdnet_s", "ms-hs-bcd"])
def test_weights_with_no_frozen_encoder_load_without_a_download(name, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    model = load_model(name)
    save_model(model, Path("again.safetensors"), frozen_stored=False)
    assert load_model("again.safetensors").state_dict().keys() == model.state_dict().keys()


def test_forest_is_not_a_building(samples):
    find_buildings(samples / "levir-cd/test/A/test_14.png", "out", gsd=0.5, progress=False)
    assert (read_raster("out/buildings.tif") == 1).mean() < 0.1


def test_the_accurate_weights_find_change_and_keep_both_guarantees():
    town = make_town(seed=2, side=256)
    before, after, _ = town.save(Path("town"))
    forwards = labels_of(before, after, weights="accurate")
    backwards = labels_of(after, before, weights="Accurate")
    assert summary_of()["weights"]["sha256"] == content_hash(weights_path("accurate"))
    assert disagreement(forwards, town.pair.change) < 0.3
    assert disagreement(forwards == 1, backwards == 2) < 0.02
    assert not labels_of(after, shutil.copy(after, "same.tif"), weights="accurate").any()


def test_the_band_study_s_weights_find_change_at_their_resolution(samples):
    folder = samples / "ms-hs-bcd/01High_Resolution/test"
    place = {"transform": TRANSFORM @ TRANSFORM.scale(5)}
    dates = [geotiff(f"{date}.tif", read_raster(folder / date / "53_14.png"), **place) for date in "AB"]
    found = labels_of(*dates, weights="ms-hs-bcd") == 1
    true = read_raster(folder / "OUT/53_14.png")[..., 0] > 127
    assert 2 * (found & true).sum() / (found.sum() + true.sum()) > 0.3


@pytest.mark.slow
def test_the_recipe_runs_from_step_0_and_leaves_the_package_alone():
    for region, name in enumerate(["north", "south"]):
        for number, split in enumerate(["train", "val", "test"]):
            pair = make_town(10 * region + number, 256).pair
            layers = {"A": pair.before, "B": pair.after, "label": colour_change(pair.change)}
            if name == "north":
                layers |= {"buildings_before": pair.buildings_before, "buildings_after": pair.buildings_after}
            for part, layer in layers.items():
                write_raster(Path("tiles", name, split, part, f"{number}.png"), np.asarray(layer))
        prepare("folders", name, "data", source=Path("tiles", name), gsd=0.5)
    shipped = {path: content_hash(path) for path in WEIGHTS_FOLDER.iterdir()}

    run_in_process("shipped_model", "-p", "tiny", "true", "-p", "own", "north,south")

    card = json.loads(Path("work/shipped/model_card.json").read_bytes())
    assert card["bctdnet_s"]["sha256"] == content_hash(Path("work/shipped/weights/bctdnet_s.onnx"))
    assert set(card["bctdnet_s"]["test"]) == {"north", "south"}
    assert load_model("work/shipped/weights/bctdnet.safetensors").encoder.sam is not None
    assert load_model("work/shipped/weights/accurate.safetensors").pyramid.frozen is not None
    assert set(card["left_out"]) == {"south"}
    assert shipped == {path: content_hash(path) for path in WEIGHTS_FOLDER.iterdir()}
