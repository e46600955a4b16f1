"""What `detect` writes, and what it leaves alone."""

import os
import resource
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
import rasterio.shutil
import shapely
from affine import Affine
from helpers import BCTD, disagreement, geotiff, kill_when, labels_of, refusal, summary_of
from hypothesis import given
from hypothesis import strategies as st
from rasterio.features import rasterize
from safetensors.torch import save_file
from shapely import affinity

from bctd_nb import create_model, detect, evaluate, load_model
from bctd_nb.cli import main
from bctd_nb.data.geo.squaring import square_outlines
from bctd_nb.data.pairs import Pair, reverse
from bctd_nb.data.town import CRS, TRANSFORM, make_town
from bctd_nb.errors import InputError
from bctd_nb.models.checkpoints import save_model
from bctd_nb.scene.prediction import Job

COLUMNS = ["change_id", "type", "area_m2", "confidence", "date_before", "date_after", "geometry"]


def corner_angles(outline):
    steps = np.diff(np.array(outline.exterior.coords) @ [1, 1j])
    return np.abs(np.degrees(np.angle(steps / np.roll(steps, 1))))


def test_outputs_overlay_the_input(clean, files, expected):
    with rasterio.open(clean.folder / "change.tif") as raster, rasterio.open(files[0]) as before:
        assert (raster.crs, raster.transform, raster.shape) == (before.crs, before.transform, before.shape)
        assert (raster.nodata, raster.tags(ns="IMAGE_STRUCTURE")["LAYOUT"]) == (255, "COG")
        assert (raster.colormap(1)[1][:3], raster.colormap(1)[2][:3]) == ((0, 255, 0), (255, 0, 0))
    layer = geopandas.read_file(clean.folder / "changes.gpkg", layer="changes")
    values = layer["type"].map({"new": 1, "demolished": 2, "replaced": 3})
    burnt = rasterize(zip(layer.geometry, values, strict=True), expected.shape, transform=TRANSFORM)
    assert disagreement(burnt, expected) < 0.12
    assert layer.is_valid.all() and layer.confidence.between(0.3, 1).all() and layer.change_id.is_unique
    assert summary_of(clean.folder)["counts"]["new"] == (values == 1).sum()
    assert evaluate(clean.folder, files[2]).loc[("buildings", "mean"), "f1"] > 80


def test_outlines_are_square_unless_asked_to_be_traced(clean, files, expected):
    traced = detect(*files[:2], "out", outlines="traced", progress=False).changes
    square_share = [
        np.mean(abs(np.concatenate(list(map(corner_angles, layer.geometry))) - 90) < 10)
        for layer in (clean.changes, traced)
    ]
    assert square_share[0] > 0.9 and square_share[1] < 0.5
    values = traced["type"].map({"new": 1, "demolished": 2})
    assert (
        disagreement(
            rasterize(zip(traced.geometry, values, strict=True), expected.shape, transform=TRANSFORM),
            expected,
        )
        < 0.06
    )


@given(
    st.lists(
        st.tuples(st.floats(0, 60), st.floats(0, 60), st.floats(1, 14), st.floats(0.3, 1), st.floats(0, 180)),
        min_size=1,
        max_size=8,
    )
)
def test_squaring_any_blobs_keeps_them_valid_apart_and_in_place(blobs):
    ellipses = [
        affinity.rotate(affinity.scale(shapely.Point(x, y).buffer(radius, 3), 1, flat), angle)
        for x, y, radius, flat, angle in blobs
    ]
    outlines = shapely.get_parts(shapely.union_all(ellipses))
    squared = square_outlines(outlines, pixel=1)
    assert shapely.is_valid(squared).all() and (shapely.get_type_id(squared) == 3).all()
    assert shapely.union_all(squared).area == pytest.approx(shapely.area(squared).sum())
    assert (
        shapely.area(shapely.symmetric_difference(squared, outlines)) < 2.5 * shapely.length(outlines)
    ).all()


def test_swapping_the_dates_swaps_the_types(files, expected, town):
    backwards = labels_of(files[1], files[0])
    assert (reverse(Pair("", town.pair.before, town.pair.after, backwards)).change == expected).all()


def test_no_change_gives_a_valid_empty_layer(files):
    assert not labels_of(files[0], files[0], formats="geojson,csv").any()
    assert list(geopandas.read_file("out/changes.gpkg", layer="changes")) == COLUMNS
    assert geopandas.read_file("out/changes.geojson").empty and pd.read_csv("out/changes.csv").empty


@pytest.mark.parametrize("window", [64, 160])
def test_windows_leave_no_seams_and_cut_no_building(files, clean, expected, window):
    assert disagreement(labels_of(*files[:2], window=window), expected) < 0.01
    assert summary_of()["counts"] == clean.summary["counts"]


def test_areas_are_true_across_the_180th_meridian(town, clean):
    place = {"crs": "EPSG:32760", "transform": Affine(0.5, 0, 819_680, 0, -0.5, 8_140_250)}
    dates = [geotiff(f"{name}.tif", getattr(town.pair, name), **place) for name in ("before", "after")]
    changes = detect(*dates, "out", progress=False).changes
    assert (changes.to_crs(4326).bounds.eval("maxx - minx") > 359).any()
    assert changes.area_m2.tolist() == pytest.approx(clean.changes.area_m2.tolist(), rel=0.01)


def test_an_area_of_interest_a_threshold_zones_and_formats(files, clean):
    west, east = (shapely.box(*TRANSFORM @ (left, 440), *TRANSFORM @ (left + 240, 0)) for left in (0, 240))
    geopandas.GeoSeries([west], crs=CRS).to_crs(4326).to_file("area.geojson")
    geopandas.GeoDataFrame({"name": ["=1+1", "East"]}, geometry=[west, east], crs=CRS).to_file("zones.gpkg")
    command = ["detect", *map(str, files[:2]), "--out", "out", "--dates", "2019, 2024"]
    assert main([*command, "--zones", "zones.gpkg", "--formats", "geojson,csv"]) == 0

    zones, table = pd.read_csv("out/zones.csv"), pd.read_csv("out/changes.csv")
    new = clean.changes[clean.changes["type"] == "new"]
    assert zones.name.tolist() == ["'=1+1", "East"] and zones.new_m2.sum() == pytest.approx(new.area_m2.sum())
    assert zones.new_count.tolist() == [
        new.representative_point().within(zone).sum() for zone in (west, east)
    ]
    assert set(table.date_after) == {2024} and table.latitude.between(47.8, 47.9).all()
    geojson = geopandas.read_file("out/changes.geojson")
    assert geojson.crs.to_epsg() == 4326 and geojson.change_id.tolist() == clean.changes.change_id.tolist()

    part = detect(*files[:2], "out", aoi="area.geojson", progress=False).changes
    inner = clean.changes[clean.changes.within(west.buffer(-30))]
    assert part.within(west.buffer(0.1)).all() and len(inner)
    for outline in inner.geometry:  # the network sees less context, so an outline may differ a little
        assert (part.intersection(outline).area / part.union(outline).area).max() > 0.85
    assert not Path("out/zones.csv").exists()  # it described the earlier result
    strict = detect(*files[:2], "out", threshold=0.95, progress=False)
    assert 0 < strict.changes.area_m2.sum() < 0.95 * clean.changes.area_m2.sum()


@pytest.mark.parametrize("name", ["report.html", "summary.json", "changes.gpkg", "change.tif"])
def test_only_our_own_unedited_outputs_are_replaced(name, files, monkeypatch, capsys):
    command = ["detect", *map(str, files[:2]), "--out", "out"]
    assert main(command) == 0 == main(command)
    with Path("out", name).open("ab") as file:
        file.write(b" ")
    edited = Path("out", name).read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(Job, "predict", lambda *_: pytest.fail("the work started"))
        assert name in refusal(capsys, *command)
    assert Path("out", name).read_bytes() == edited
    assert main([*command, "--overwrite"]) == 0 and Path("out", name).read_bytes() != edited


def test_a_geopackage_that_a_gis_holds_open_is_not_replaced(files, capsys):
    labels_of(*files[:2])
    with closing(sqlite3.connect("out/changes.gpkg")) as gis:
        gis.executescript("PRAGMA journal_mode=WAL; UPDATE gpkg_contents SET description = 'mine';")
        assert "open in another program" in refusal(
            capsys, "detect", files[0], files[0], "--out", "out", "--overwrite"
        )


def test_no_output_overwrites_an_input(files, town):
    after = geotiff("out/change.tif", town.pair.after)
    rasterio.shutil.copy(after, "through.vrt", "VRT")
    content = after.read_bytes()
    for given_as in (after, "through.vrt", "out"):
        with pytest.raises(InputError, match="is an input"):
            labels_of(files[0], given_as, overwrite=True)
    assert after.read_bytes() == content


def test_any_folder_name_and_any_terminal_will_do(files):
    command = [*BCTD, "detect", *files[:2], "--out", "done! 100% é"]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONIOENCODING": "cp932"}, capture_output=True, check=True
    )
    assert b"demolished" in done.stdout
    assert evaluate("done! 100% é", "done! 100% é/changes.gpkg").loc[("buildings", "mean"), "f1"] == 100


def test_a_full_disk_is_one_message_and_the_windows_are_kept(files):
    def limit_files():  # more than any window needs, and less than a GeoPackage does
        resource.setrlimit(resource.RLIMIT_FSIZE, (90_000, 90_000))

    command = [*BCTD, "detect", *files[:2], "--out", "out", "--window", "96"]
    done = subprocess.run(command, preexec_fn=limit_files, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert len(list(Path("out").glob(".unfinished/*/*.block"))) == 25 and not Path("out/change.tif").exists()


def test_wrong_weights_are_refused(files):
    save_file(create_model("snunet", width=4).state_dict(), "foreign.safetensors")
    save_model(
        create_model("snunet", 12, width=4), Path("twelve.safetensors"), bands=[f"B{n}" for n in range(12)]
    )
    broken = load_model()
    next(broken.parameters()).data[0, 0, 0, 0] = np.nan
    save_model(broken, Path("nan.safetensors"))
    causes = {
        "foreign.safetensors": "not a bctd-nb",
        files[0]: "not a bctd-nb",
        "twelve.safetensors": "missing",
        "nan.safetensors": "holds NaN",
    }
    for weights, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            labels_of(*files[:2], weights=weights)


@pytest.mark.parametrize(("task", "kind"), [("type", "new"), ("binary", "changed")])
def test_any_checkpoint_works_at_its_own_resolution(task, kind, files):
    model = create_model("snunet", task=task, width=4)
    model.classifier.bias.data[1] = 99
    save_model(model, Path("own.safetensors"), gsd=1.0)
    changes = detect(*files[:2], "out", weights="own.safetensors", progress=False).changes
    assert changes["type"].tolist() == [kind] and changes.area_m2[0] == pytest.approx(220**2, rel=0.01)


def saved_windows():
    return sorted(Path("out").glob(".unfinished/*/[0-9]*.block"))


def count_predictions(monkeypatch):
    predicted, predict = [], Job.predict
    monkeypatch.setattr(Job, "predict", lambda job, cores: predicted.extend(cores) or predict(job, cores))
    return predicted


def test_a_killed_job_resumes_and_redoes_a_damaged_window(monkeypatch):
    before, after, _ = make_town(0, 640).save(Path("town"))
    kill_when(lambda: len(saved_windows()) > 2, "detect", before, after, "--out", "out", "--window", 96)
    assert not Path("out/change.tif").exists()
    saved_windows()[0].write_bytes(b"")
    done, predicted = len(saved_windows()) - 1, count_predictions(monkeypatch)
    resumed = labels_of(before, after, window=96)
    assert len(predicted) == 49 - done and disagreement(resumed, labels_of(before, after, "whole")) < 0.01


def test_windows_of_a_file_that_was_replaced_behind_two_vrts_are_not_reused():
    town = make_town(0, 640)
    before, after, _ = town.save(Path("town"))
    rasterio.shutil.copy(after, "inner.vrt", "VRT")
    Path("outer.vrt").write_text(Path("inner.vrt").read_text().replace("town/after.tif", "inner.vrt"))
    kill_when(lambda: len(saved_windows()) > 8, "detect", before, "outer.vrt", "--out", "out", "--window", 96)
    geotiff(after, town.pair.before)
    assert not labels_of(before, "outer.vrt", window=96).any()


def test_scoring_says_what_it_could_not_use(clean, capsys):
    line = geopandas.GeoDataFrame({"type": ["new"]}, geometry=[clean.changes.exterior[0]], crs=CRS)
    pd.concat([clean.changes[["type", "geometry"]], line]).to_file("mixed.geojson")
    assert main(["evaluate", str(clean.folder), "mixed.geojson"]) == 0
    assert "1 features of mixed.geojson are points, lines or empty" in capsys.readouterr().out
    line.to_file("lines.geojson")
    assert "holds no polygons" in refusal(capsys, "evaluate", clean.folder, "lines.geojson")
