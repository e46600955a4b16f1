"""One image, a register and a series."""

import shutil
import subprocess
from pathlib import Path

import geopandas
import numpy as np
import pytest
import shapely
from helpers import BCTD, geotiff, refusal
from rasterio.features import rasterize
from scipy.ndimage import maximum_filter

from bctd_nb import create_model, detect, evaluate, find_buildings
from bctd_nb.cli import main
from bctd_nb.commands.bench.inputs import cut_into_tiles
from bctd_nb.data.geo.matching import count_buildings
from bctd_nb.data.rasters import read_raster
from bctd_nb.data.town import CRS, TRANSFORM
from bctd_nb.inference.onnx_engine import OnnxEngine
from bctd_nb.models.checkpoints import save_model


@pytest.fixture
def register(town):
    """The earlier footprints, with columns whose names clash with ours."""
    footprints = town.footprints(0)
    numbers = np.arange(len(footprints)) + 2**53  # too large for a float to hold
    columns = {
        "id": numbers,
        "Type": "house",
        "gone": [shape not in town.footprints(1) for shape in footprints],
    }
    return geopandas.GeoDataFrame(columns, geometry=footprints, crs=CRS)


@pytest.fixture
def built(town):
    return [shape for shape in town.footprints(1) if shape not in town.footprints(0)]


def of_type(result, name):
    return result.changes[result.changes["type"] == name]


@pytest.mark.parametrize("window", ["96", "1024"])
def test_the_buildings_of_one_image(window, files, town):
    assert main(["buildings", str(files[1]), "--out", "out", "--window", window]) == 0
    labels = read_raster("out/buildings.tif")[..., 0]
    assert set(np.unique(labels)) == {0, 1} and labels.shape == (440, 440)
    assert (
        evaluate("out", geotiff("truth.tif", town.pair.buildings_after)).loc[
            ("pixels (pooled)", "change"), "f1"
        ]
        > 85
    )
    layer = geopandas.read_file("out/buildings.gpkg", layer="buildings")
    assert count_buildings(layer.geometry, town.footprints(1))[1:].sum() <= 1 and layer.building_id.is_unique


def test_a_long_series_of_tiles_keeps_few_files_open(files):
    tiles = cut_into_tiles(Path(shutil.copy(files[0], "date.tif")), 64)
    dates = [shutil.copytree(tiles, str(year)) for year in range(2015, 2021)]
    command = ["bash", "-c", 'ulimit -n 256 && exec "$@"', "-", *BCTD]
    assert subprocess.run([*command, "detect", *dates, "--out", "out"]).returncode == 0


def test_weights_that_never_saw_footprints_are_refused(files, capsys):
    save_model(create_model("bctdnet_s"), Path("change-only.safetensors"))
    assert "whole footprints" in refusal(
        capsys, "buildings", files[1], "--out", "out", "--weights", "change-only.safetensors"
    )


@pytest.mark.parametrize(
    ("name", "crs", "east"), [("list.gpkg", CRS, 0), ("list.geojson", 4326, 7), ("list.fgb", 3857, -3)]
)
def test_a_register_keeps_its_own_rows(name, crs, east, register, built, files):
    register.geometry = register.translate(east, 0)
    register.to_crs(crs).to_file(name)
    result = detect(name, files[1], "out", progress=False)
    layer = geopandas.read_file("out/changes.gpkg", layer="changes", where="type = 'demolished'").sort_values(
        "id"
    )
    gone = register[register.gone]
    assert layer.id.tolist() == gone.id.tolist() and set(layer.register_Type) == {"house"}
    assert shapely.equals_exact(layer.normalize().to_numpy(), gone.normalize().to_numpy(), 0.01).all()
    assert count_buildings(of_type(result, "new").geometry, built).tolist() == [len(built), 0, 0]
    offset = result.summary["register"]["offset"]
    assert offset["right_m"] == pytest.approx(east, abs=0.7) and offset["reliable"] and not offset["varies"]
    assert set(np.unique(read_raster("out/change.tif"))) == {0, 1, 2}


def test_a_few_footprints_are_not_moved_onto_other_houses(register, files):
    for number in register.index[register.gone][:6]:
        register.loc[[number]].to_file("one.gpkg")
        result = detect("one.gpkg", files[1], "out", progress=False)
        assert result.summary["register"]["offset"]["right_m"] == 0
        assert len(of_type(result, "demolished")) == 1


def test_a_register_of_one_district_is_pointed_to_the_area_of_interest(register, files):
    for name, listed in {"whole": register, "district": register.head(4)}.items():
        listed.to_file(f"{name}.gpkg")
        notes = detect(f"{name}.gpkg", files[1], name, progress=False).summary["notes"]
        assert any("--aoi" in note for note in notes) == (name == "district")


def test_hidden_and_outlying_footprints_are_not_observed(register, town):
    image = town.pair.after[:, :330].copy()
    image[:220] = 0
    register.to_file("list.gpkg")
    result = detect("list.gpkg", geotiff("part.tif", image), "out", progress=False)
    visible = shapely.box(*TRANSFORM @ (0, 440), *TRANSFORM @ (330, 220))
    assert set(register.id[~register.intersects(visible)]) <= set(of_type(result, "not observed").id)
    assert set(register.id[register.within(visible) & register.gone]) == set(of_type(result, "demolished").id)


def test_invalid_and_repeated_footprints_are_repaired(register, files):
    standing = register[~register.gone].iloc[:2]
    left, bottom, right, top = register[register.gone].geometry.iloc[0].bounds
    bow_tie = shapely.Polygon([(left, bottom), (right, top), (right, bottom), (left, top)])
    shapes = [*register.geometry[~register.gone], *standing.geometry, bow_tie, None, shapely.Point(left, top)]
    geopandas.GeoSeries(shapes, crs=CRS).to_file("list.geojson")
    result = detect("list.geojson", files[1], "out", progress=False)
    assert (
        of_type(result, "demolished").is_valid.tolist() == [True]
        and "2 features" in result.summary["notes"][0]
    )


def test_a_register_that_cannot_be_placed_is_refused(register, files, capsys):
    register.translate(50_000, 0).to_file("elsewhere.gpkg")
    register[["geometry"]].to_file("bare.shp")
    Path("bare.prj").unlink()
    register.iloc[:0].to_file("empty.gpkg")
    for name, cause in {
        "elsewhere.gpkg": "no polygon on the imagery",
        "bare.shp": "has no CRS",
        "empty.gpkg": "lists no building",
    }.items():
        assert cause in refusal(capsys, "detect", name, files[1], "--out", "out")
    assert "must come first" in refusal(capsys, "detect", files[1], "elsewhere.gpkg", "--out", "out")


def test_a_series_dates_each_building_once(town, built, monkeypatch):
    def with_houses(image, houses, source):
        where = maximum_filter(rasterize(houses, (440, 440), transform=TRANSFORM), 13)
        return np.where(where[..., None], source, image)

    before, after = town.pair.before, town.pair.after
    early, flickering, clouded = built[:3]
    second = with_houses(before, [early, flickering], after)
    third = with_houses(with_houses(after, [flickering], before), [clouded], np.uint8(0))
    dates = [
        geotiff(f"{year}.tif", image)
        for year, image in zip((2015, 2018, 2021, 2024), (before, second, third, after), strict=True)
    ]
    calls, buildings = [], OnnxEngine.buildings
    monkeypatch.setattr(OnnxEngine, "buildings", lambda *arguments: calls.append(1) or buildings(*arguments))
    result = detect(*dates, out="out", progress=False)

    def row_of(house):
        (row,) = result.changes[result.changes.intersects(house.centroid)].itertuples()
        return row.type, row.date_before, row.date_after, row.flickers

    assert row_of(early) == ("new", "2015", "2018", False)
    assert row_of(flickering) == ("new", "2021", "2024", True)
    assert row_of(clouded) == ("new", "2018", "2024", False)
    assert row_of(built[3]) == ("new", "2018", "2021", False)
    assert result.summary["counts"]["new"] == len(built) and len(calls) == 4  # one for each date
    assert set(of_type(result, "demolished").date_after) == {"2021"}


def test_a_building_that_comes_and_goes_is_neither_new_nor_demolished(files):
    result = detect(files[0], files[1], files[0], "out", progress=False)
    assert set(result.changes["type"]) == {"flickering"} and result.changes.flickers.all()
    assert not read_raster("out/change.tif").any()


def test_an_image_with_no_building_gives_empty_layers():
    field = geotiff(
        "field.tif", np.random.default_rng(0).normal((90, 110, 70), 4, (200, 200, 3)).astype(np.uint8)
    )
    assert find_buildings(field, "one", progress=False).buildings.empty
    assert detect(field, field, field, "series", progress=False).changes.empty
