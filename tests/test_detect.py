"""Scenes as people deliver them: each must give the clean pair's result, or a clear refusal."""

import json
from pathlib import Path

import geopandas
import numpy as np
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from helpers import disagreement, geotiff, kill_when, labels_of, reprojected
from PIL import Image
from rasterio.enums import ColorInterp
from rasterio.features import rasterize
from safetensors.torch import save_file
from scipy.ndimage import maximum_filter

from bctd_nb import create_model, detect
from bctd_nb.cli import main
from bctd_nb.data.pairs import Pair, reverse
from bctd_nb.data.rasters import write_raster
from bctd_nb.data.town import TRANSFORM, make_town
from bctd_nb.errors import InputError
from bctd_nb.experiments.evaluation import evaluate
from bctd_nb.scene.prediction import Job
from bctd_nb.models.checkpoints import save_model


@pytest.fixture(scope="module")
def files(town, tmp_path_factory):
    return town.save(tmp_path_factory.mktemp("town"))


@pytest.fixture(scope="module")
def clean(files, tmp_path_factory):
    return detect(*files[:2], tmp_path_factory.mktemp("clean"), progress=False)


@pytest.fixture(scope="module")
def expected(clean):
    with rasterio.open(clean.folder / "change.tif") as raster:
        return raster.read(1)


def tagged(path, *colours):
    with rasterio.open(path, "r+") as raster:
        raster.colorinterp = [ColorInterp[colour] for colour in colours]
    return path


def test_outputs_overlay_the_input(clean, files, expected):
    with rasterio.open(clean.folder / "change.tif") as raster, rasterio.open(files[0]) as before:
        assert (raster.crs, raster.transform, raster.shape) == (before.crs, before.transform, before.shape)
        assert (raster.nodata, raster.tags(ns="IMAGE_STRUCTURE")["LAYOUT"]) == (255, "COG")
        assert (raster.colormap(1)[1][:3], raster.colormap(1)[2][:3]) == ((0, 255, 0), (255, 0, 0))
    layer = geopandas.read_file(clean.folder / "changes.gpkg", layer="changes")
    values = layer["type"].map({"new": 1, "demolished": 2, "replaced": 3})
    assert (
        disagreement(
            rasterize(zip(layer.geometry, values, strict=True), expected.shape, transform=TRANSFORM), expected
        )
        < 0.06
    )
    assert (
        layer.is_valid.all()
        and layer.confidence.between(0.3, 1).all()
        and layer.count_coordinates().mean() < 30
    )
    assert json.loads((clean.folder / "summary.json").read_text())["counts"]["new"] == (values == 1).sum()
    assert evaluate(clean.folder, files[2]).loc[("buildings", "mean"), "f1"] > 80


def test_swapping_the_dates_swaps_the_types(files, expected, town):
    backwards = labels_of(files[1], files[0])
    assert (reverse(Pair("", town.pair.before, town.pair.after, backwards)).change == expected).all()


def test_no_change_gives_a_valid_empty_layer(files):
    assert not labels_of(files[0], files[0]).any()
    assert list(geopandas.read_file("out/changes.gpkg", layer="changes")) == [
        "type",
        "area_m2",
        "confidence",
        "geometry",
    ]


def test_light_alone_is_not_change(files, town):
    lit = (255 * (town.pair.before / 255) ** 0.7 * np.linspace(0.7, 1.1, 440)[:, None, None]).clip(0, 255)
    assert (labels_of(files[0], geotiff("lit.tif", lit.astype(np.uint8))) > 0).mean() < 0.001


@pytest.mark.parametrize("window", [64, 160])
def test_windows_leave_no_seams_and_cut_no_building(files, clean, expected, window):
    assert disagreement(labels_of(*files[:2], window=window), expected) < 0.01
    assert json.loads(Path("out/summary.json").read_text())["counts"] == clean.summary["counts"]


def _hot(image):
    image = image * np.uint16(16)
    image[5, 5] = 65535
    return geotiff("after.tif", image)


def _vrt(image):
    rasterio.shutil.copy(geotiff("source.tif", image), "after.vrt", "VRT")
    return "after.vrt"


def _tiles(image):
    for top, left in [(0, 0), (0, 190), (230, 0), (230, 190)]:  # overlapping a little
        geotiff(
            f"tiles/{top}_{left}.TIF",
            image[top : top + 250, left : left + 250],
            transform=TRANSFORM @ Affine.translation(left, top),
        )
    Path("tiles/.DS_Store").touch()
    Path("tiles/readme.txt").touch()
    return "tiles"


DELIVERIES = {
    "16-bit": lambda image: geotiff("after.tif", image * np.uint16(257)),
    "12-bit with a hot pixel": _hot,
    "float": lambda image: geotiff("after.tif", image / np.float32(255)),
    "BGR": lambda image: tagged(geotiff("after.tif", image[..., ::-1]), "blue", "green", "red"),
    "RGBA": lambda image: geotiff("after.tif", np.dstack([image, np.full(image.shape[:2], 255, np.uint8)])),
    "near-infrared taken for alpha": lambda image: geotiff("after.tif", image[..., [0, 1, 2, 1]]),
    "south up": lambda image: geotiff(
        "after.tif", image[::-1], transform=TRANSFORM @ Affine(1, 0, 0, 0, -1, 440)
    ),
    "VRT": _vrt,
    "tiles": _tiles,
}


@pytest.mark.parametrize("delivery", DELIVERIES)
def test_other_deliveries_give_the_same_result(delivery, files, town, expected):
    labels = labels_of(files[0], DELIVERIES[delivery](town.pair.after))
    assert (labels != 255).all() and disagreement(labels, expected) < 0.002


def test_bands_can_be_named(files, town, expected):
    five = geotiff("five.tif", town.pair.after[..., [0, 2, 1, 0, 0]].astype(np.uint16))
    with pytest.raises(InputError, match=r"five\.tif has 5 bands.*--bands"):
        labels_of(files[0], five)
    assert (labels_of(files[0], five, bands="1,2,3/4,3,2") == expected).all()


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_pictures_need_a_scale(suffix, town, clean):
    for name in ("before", "after"):
        Image.fromarray(getattr(town.pair, name)).save(f"{name}.{suffix}", quality=97)
    with pytest.raises(InputError, match="--gsd"):
        labels_of(f"before.{suffix}", f"after.{suffix}")
    result = detect(f"before.{suffix}", f"after.{suffix}", "out", gsd=0.5, progress=False)
    assert result.summary["areas_m2"] == pytest.approx(clean.summary["areas_m2"], rel=0.1, abs=20)
    assert (
        evaluate("out", write_raster(Path("truth.png"), town.pair.change)).loc[("buildings", "mean"), "f1"]
        > 80
    )


@pytest.mark.parametrize(("crs", "factor"), [(4326, 1.3), (3857, 1), (32632, 2.5)])
def test_any_crs_and_resolution(crs, factor, files, clean, expected):
    assert disagreement(labels_of(files[0], reprojected(files[1], crs, factor)), expected) < 0.15
    earlier = reprojected(files[0], crs, factor)
    result = detect(earlier, files[1], "other", progress=False)
    assert result.changes.crs.to_epsg() == crs
    assert result.changes.area_m2.sum() == pytest.approx(clean.changes.area_m2.sum(), rel=0.1)
    assert evaluate("other", clean.folder / "changes.gpkg").loc[("buildings", "mean"), "f1"] > 85
    with rasterio.open("other/change.tif") as raster, rasterio.open(earlier) as source:
        offset = ~source.transform @ raster.transform
    assert offset.almost_equals(Affine.translation(round(offset.c), round(offset.f)), 1e-4)


def test_a_shift_is_corrected_and_reported(files, town):
    moved = geotiff("moved.tif", town.pair.after, transform=Affine.translation(4, 2.5) @ TRANSFORM)
    labels, shift = labels_of(files[0], moved), json.loads(Path("out/summary.json").read_text())["shift"]
    assert shift["corrected"] and (shift["right_m"], shift["down_m"]) == pytest.approx((4, -2.5), abs=0.3)
    aligned = (geotiff(f"{name}.tif", getattr(town.pair, name)[:-5, 8:]) for name in ("before", "after"))
    assert disagreement(labels, labels_of(*aligned, "aligned")) < 0.002


@pytest.mark.parametrize("how", ["nodata", "undeclared", "alpha", "nan", "cloud"])
def test_unseen_ground_is_never_demolished(how, files, town, expected):
    hidden = np.zeros((440, 440, 1), bool)
    hidden[100:300, :250] = True
    image, options = town.pair.after, {}
    if how == "cloud":
        after = geotiff("after.tif", np.where(hidden, np.uint8(250), image))
        options["masks"] = write_raster(Path("cloud.png"), hidden.astype(np.uint8))
    elif how == "alpha":
        after = geotiff("after.tif", np.dstack([image, ~hidden * np.uint8(255)]))
    else:
        fill = {"nodata": np.uint8(255), "undeclared": np.uint8(0), "nan": np.float32("nan")}[how]
        after = geotiff("after.tif", np.where(hidden, fill, image), nodata=255 if how == "nodata" else None)
    labels = labels_of(files[0], after, **options)
    assert ((labels == 255) == hidden[..., 0]).all()
    assert not ((labels == 2) & ~maximum_filter(town.pair.change == 2, 9) & (expected != 2)).any()
    # A roof that the edge cuts in half may be missed. Away from the edge, nothing differs.
    assert disagreement(np.where(maximum_filter(hidden[..., 0], 81), 255, labels), expected) < 0.02


def _truncated(path):
    Path(path).write_bytes(Path(path).read_bytes()[: Path(path).stat().st_size // 2])
    return path


REFUSALS = {
    "do not overlap": lambda image: geotiff(
        "bad.tif", image, transform=Affine.translation(9000, 0) @ TRANSFORM
    ),
    "do not overlap.": lambda image: geotiff("bad.tif", image, crs="EPSG:32760"),
    "truncated": lambda image: _truncated(geotiff("bad.tif", image)),
    "truncated,": lambda image: _truncated(geotiff("bad.jpg", image)),
    "too coarse": lambda image: geotiff("bad.tif", image, transform=TRANSFORM @ Affine.scale(20)),
    "has 2 bands": lambda image: geotiff("bad.tif", image[..., :2]),
    "has no CRS": lambda image: write_raster(Path("bad.png"), image),
    "all nodata": lambda image: geotiff("bad.tif", 0 * image, nodata=0),
    "no such file": lambda image: "bad.tif",
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_is_one_message_and_loses_nothing(cause, files, town, capsys):
    Path("out").mkdir()
    Path("out/change.tif").write_text("an earlier result")
    assert main(["detect", str(files[0]), str(REFUSALS[cause](town.pair.after)), "--out", "out"]) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert cause in message and "bad." in message
    assert Path("out/change.tif").read_text() == "an earlier result"


def test_no_output_overwrites_an_input(files, town):
    after = geotiff("out/change.tif", town.pair.after)
    rasterio.shutil.copy(after, "through.vrt", "VRT")
    content = after.read_bytes()
    for given in (after, "through.vrt", "out"):
        with pytest.raises(InputError, match="is an input"):
            labels_of(files[0], given)
    assert after.read_bytes() == content


def test_wrong_weights_are_refused(files):
    save_file(create_model("snunet", width=4).state_dict(), "foreign.safetensors")
    save_model(
        create_model("snunet", 12, width=4), Path("twelve.safetensors"), bands=[f"B{n}" for n in range(12)]
    )
    for weights, cause in [
        ("foreign.safetensors", "not a bctd-nb"),
        (files[0], "not a bctd-nb"),
        ("twelve.safetensors", "missing"),
    ]:
        with pytest.raises(InputError, match=cause):
            labels_of(*files[:2], weights=weights)


@pytest.mark.parametrize(("task", "kind"), [("type", "new"), ("binary", "changed")])
def test_any_checkpoint_works_at_its_own_resolution(task, kind, files):
    model = create_model("snunet", task=task, width=4)
    model.classifier.bias.data[1] = 99
    save_model(model, Path("own.safetensors"), gsd=1.0)
    result = detect(*files[:2], "out", weights="own.safetensors", progress=False)
    assert result.changes["type"].tolist() == [kind] and result.changes.area_m2[0] == pytest.approx(
        220**2, rel=0.01
    )


def test_a_killed_job_resumes(monkeypatch):
    before, after, _ = make_town(0, 640).save(Path("town"))
    kill_when(
        lambda: len(list(Path("out").glob(".unfinished/*/[0-9]*.block"))) > 2,
        "detect",
        before,
        after,
        "--out",
        "out",
        "--window",
        96,
    )
    assert not Path("out/change.tif").exists()
    done, calls, read = len(list(Path("out").glob(".unfinished/*/[0-9]*.block"))), [], Job.read
    monkeypatch.setattr(Job, "read", lambda job, core: calls.append(core) or read(job, core))
    resumed = labels_of(before, after, window=96)
    assert len(calls) == 49 - done and disagreement(resumed, labels_of(before, after, "whole")) < 0.01
