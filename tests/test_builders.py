"""Datasets that are cut from whole scenes: a town, corrected changes, several sensors and WHU-MCD."""

import json
import shutil
import warnings
from pathlib import Path

import geopandas
import numpy as np
import papermill
import pytest
import rasterio
import shapely
from affine import Affine
from dataset_helpers import network_inputs, total
from helpers import ROOT, geotiff, reprojected
from rasterio.features import rasterize

from bctd_nb import detect, open_dataset, prepare, train
from bctd_nb.cli import main
from bctd_nb.data.pairs import REVERSED, SPLITS, UNKNOWN, untyped
from bctd_nb.data.rasters import read_raster, write_raster
from bctd_nb.data.town import CRS, TRANSFORM, make_town
from bctd_nb.errors import InputError
from bctd_nb.models.cards import read_card

WEST = shapely.box(500_000, 5_299_780, 500_110, 5_300_000)  # the western half of the `town` fixture
QUICK = {"recipe": "epochs=1, steps=1, crop=64", "progress": False}


def vectors(name, shapes, **columns):
    geopandas.GeoDataFrame(columns, geometry=list(shapes), crs=CRS).to_crs(4326).to_file(name)
    return name


def dated(town, labels=("2019", "2024"), suffix="gpkg"):
    *images, _ = town.save(Path())
    return [
        (labels[date], images[date], vectors(f"{date}.{suffix}", town.footprints(date))) for date in (0, 1)
    ]


def town_command(dates):
    return ["prepare", "town", "--name", "mine", *(str(word) for date in dates for word in ("--date", *date))]


def mosaic(dataset, layer="change"):
    """One layer of all tiles, put together again. Tiles that were dropped are 255."""
    side = dataset.info.tile
    whole = np.full((1024, 1024, *getattr(dataset[0], layer).shape[2:]), UNKNOWN, np.uint8)
    for pair in dataset:
        top, left = (side * int(number) for number in pair.name.split()[-1].split("_"))
        whole[top : top + side, left : left + side] = getattr(pair, layer)
    return whole


def test_three_dates_with_a_rebuilt_lot_and_a_review(town):
    def lot(column, shift=0.0):
        return shapely.box(500_010 + 30 * column + shift, 5_299_970, 500_020 + 30 * column + shift, 5_299_980)

    years = {
        "2017": [lot(0), lot(1), lot(2)],
        "2019": [lot(0, 1), lot(2, 6), lot(3)],
        "2023": [lot(0), lot(2, 6)],
    }
    command = ["prepare", "town", "--name", "mine", "--tile", "128"]
    for (year, outlines), suffix in zip(years.items(), ("shp", "gpkg", "geojson"), strict=True):
        geopandas.GeoSeries(outlines, crs=CRS).to_crs(3857).to_file(f"{year}.{suffix}")
        command += ["--date", year, str(geotiff(f"{year}.tif", town.pair.before)), f"{year}.{suffix}"]

    def areas(span):
        pairs = [pair for pair in open_dataset("mine", Path("data"), Path()) if pair.name.startswith(span)]
        return [sum(int((pair.change == value).sum()) for pair in pairs) // 4 for value in (1, 2, 3)]

    assert main(command) == 0
    assert [areas(span) for span in ("2017 to 2019", "2019 to 2023", "2017 to 2023")] == [
        [100, 100, 0],
        [0, 100, 0],
        [0, 100, 0],
    ]
    entries = open_dataset("mine", Path("data"), Path()).entries
    assert len({(entry.name.split()[-1], entry.split) for entry in entries}) == len(entries) / 3

    doubtful = geopandas.read_file("data/mine/doubtful.gpkg")
    assert len(doubtful) == 4
    doubtful.assign(decision="Changed ").to_file("data/mine/doubtful.gpkg", layer="doubtful")
    assert main([*command, "--review", "data/mine/doubtful.gpkg"]) == 0
    assert areas("2017 to 2019") == [160, 160, 40]
    assert len(geopandas.read_file("data/mine/doubtful.gpkg")) == 4  # the decisions are still there
    assert (
        main([*command, "--review", "data/mine/doubtful.gpkg", "--gsd", "1"]) == 1
    )  # that is another dataset


def test_whu_cd_s_later_release_with_offset_masks(town):
    pair = town.pair
    layers = {
        "2012": (pair.before, pair.buildings_before),
        "2016": (pair.after, np.roll(pair.buildings_after, 2, 1)),
    }
    for year, (image, mask) in layers.items():
        for part in ("train", "test"):
            geotiff(f"whu/{year}/whole_image/{part}/image/{year}_{part}.tif", image)
            write_raster(Path(f"whu/{year}/whole_image/{part}/label/{year}_{part}.tif"), mask, nbits=1)
    splits = prepare("whu-mcd", data="data", source=Path("whu"), split="blocks").statistics().values()
    assert sum(split["new"] + split["demolished"] for split in splits) == 2 * np.count_nonzero(pair.change)


def test_whu_mcd_tests_exactly_a_fifth_however_rare_its_changes(monkeypatch):
    monkeypatch.setattr("bctd_nb.data.datasets.whu_mcd.TILE", 16)  # which makes 20 by 30 tiles
    pair = make_town(0, 480).pair.window(0, 0, 315, 475)
    built = np.zeros_like(pair.change)
    built[[9, 101, 201], [21, 301, 401]] = 1
    layers = {"before/before": pair.before, "before/before_label": built}
    layers |= {"after/after": pair.after, "after/after_label": np.zeros_like(built)}
    for file, layer in layers.items():
        write_raster(Path(f"whu/{file}.tif"), layer)
    entries = prepare("whu-mcd", source="whu").entries
    assert (len(entries), sum(entry.split == "test" for entry in entries)) == (600, 120)
    assert sum(entry.name.endswith(REVERSED) for entry in entries) == 300
    assert {entry.split for entry in entries if entry.changed} == set(SPLITS)


@pytest.mark.parametrize(
    "labels",
    [
        ("2019-Jun-30", "2019-Oct-01"),
        ("30/06/2019", "1 Oct 2019"),
        ("2019-9-30", "20191001"),
        ("2019-wet", "2020"),
    ],
)
def test_dates_are_ordered_as_dates(labels, town):
    assert main(town_command(dated(town, labels)[::-1])) == 0
    assert np.array_equal(mosaic(open_dataset("mine"))[:440, :440], town.pair.change)


@pytest.mark.parametrize(
    "labels",
    [("03/04/2019", "2020"), ("2019", "2019-06"), ("2019-wet", "2019-dry"), ("old", "new"), ("2019", "2019")],
)
def test_dates_whose_order_is_in_doubt_are_refused(labels, town, capsys):
    assert main(town_command(dated(town, labels))) == 1
    assert repr(labels[0]) in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["gpkg", "geojson", "shp"])
def test_an_empty_footprint_file_is_said_plainly_before_training(suffix, town, monkeypatch):
    dates = dated(town, suffix=suffix)
    vectors(dates[0][2], [])
    note = f"0.{suffix} has no footprints on this ground, so 2019 counts as having no buildings"
    with pytest.warns(UserWarning, match=note):
        dataset = prepare("town", "mine", dates=dates)
    assert total(dataset, "new") == town.pair.buildings_after.sum()
    monkeypatch.setattr("lightning.Trainer.fit", lambda *_, **__: pytest.fail("training started"))
    with warnings.catch_warnings(), pytest.raises(UserWarning, match=note):
        warnings.filterwarnings("error", "mine: ")
        train("mine", "m.safetensors", pretrained=False)


def edit_geojson(path, edit):
    content = json.loads(Path(path).read_text())
    edit(content["features"])
    Path(path).write_text(json.dumps(content))


@pytest.mark.parametrize("corner", [0, 1])
def test_footprints_with_nan_coordinates_are_refused_by_name(corner, town, capsys):
    dates = dated(town, suffix="geojson")
    edit_geojson(
        "1.geojson", lambda features: features[3]["geometry"]["coordinates"][0].insert(corner, [np.nan, 48])
    )
    assert main(town_command(dates)) == 1
    assert "1.geojson: some coordinates are NaN" in capsys.readouterr().err


def test_lines_and_points_among_footprints_are_counted(town):
    dates = dated(town)
    vectors(
        "1.gpkg",
        [*town.footprints(1), WEST.centroid, WEST.exterior.simplify(0).boundary.envelope, WEST.boundary],
    )
    with pytest.warns(UserWarning, match="3 features of 1.gpkg are points, lines or empty"):
        assert np.array_equal(mosaic(prepare("town", "mine", dates=dates))[:440, :440], town.pair.change)


def changes_command(before="before.tif", after="after.tif", label="labels.gpkg"):
    return f"prepare changes --name mine --before {before} --after {after} --label {label}".split()


@pytest.fixture
def labelled(town):
    """The town's files in the working directory, and its changes as `labels.gpkg`."""
    town.save(Path())
    changes = town.changes()
    changes.to_file("labels.gpkg")
    return changes


@pytest.mark.parametrize("kind", ["town", "changes", "sensors"])
def test_ground_outside_the_labelled_area_is_unknown(kind, town, labelled):
    commands = {
        "town": town_command(dated(town)),
        "changes": changes_command(),
        "sensors": ["prepare", "sensors", *changes_command()[2:], "--gsd", "0.5", "--keep-unchanged"],
    }
    triangle = shapely.Polygon(WEST.exterior.coords[1:4])
    assert main([*commands[kind], "--area", vectors("area.geojson", [triangle])]) == 0
    dataset = open_dataset("mine")
    inside = shapely.contains_xy(triangle, *TRANSFORM @ (np.indices((440, 440))[::-1] + 0.5))
    truth = town.pair.change if dataset.info.task == "type" else untyped(town.pair.change)
    assert np.array_equal(mosaic(dataset)[:440, :440], np.where(inside, truth, UNKNOWN))
    assert (mosaic(dataset, "buildings_after")[:440, :440][~inside] == UNKNOWN).all()
    assert {"train", "val"} <= {entry.split for entry in dataset.entries if entry.changed}


def test_labels_in_one_corner_get_a_note_about_the_area(labelled):
    labelled.clip(shapely.box(500_000, 5_299_870, 500_130, 5_300_000)).to_file("labels.gpkg")
    with pytest.warns(UserWarning, match=r"labels.gpkg lie in \d\d% of the imagery.*--area"):
        prepare("changes", "mine", before="before.tif", after="after.tif", label="labels.gpkg")


@pytest.mark.parametrize("seed", range(4))
def test_three_changed_buildings_are_enough_for_three_splits(seed, labelled):
    labelled.iloc[[0, len(labelled) // 2, -1]].to_file("labels.gpkg")
    assert main([*changes_command(), "--seed", str(seed)]) == 0
    assert {entry.split for entry in open_dataset("mine").entries if entry.changed} == set(SPLITS)


@pytest.mark.parametrize(("count", "message"), [(0, "show no change"), (1, "change in 1 of")])
def test_too_little_change_is_refused_with_its_cause(count, message, labelled, capsys):
    vectors("labels.gpkg", [shapely.box(500_010, 5_299_980, 500_020, 5_299_990)][:count])
    assert main(changes_command()) == 1 and message in capsys.readouterr().err


def test_a_corrected_result_is_lined_up_as_it_was_detected_and_fine_tunes(town, monkeypatch):
    before, after, _ = town.save(Path())
    geotiff(after, town.pair.after * np.uint16(16), transform=Affine.translation(-6, -4) @ TRANSFORM)
    Path("later").mkdir()
    reprojected(after, "EPSG:3857").rename("later/tile.tif")
    shown = network_inputs(monkeypatch, before, "later", "shipped")
    found = read_raster("out/change.tif")[..., 0]
    geopandas.read_file("out/changes.gpkg").to_file("out/changes.gpkg", layer="changes")  # as a GIS saves it

    with pytest.warns(UserWarning, match=r"up to [67]\.\d m apart"):
        dataset = prepare("changes", "mine", before=before, after="later", label="out/changes.gpkg")
    whole = np.s_[: found.shape[0], : found.shape[1]]
    change = mosaic(dataset)[whole]
    known = change != UNKNOWN
    assert known.mean() > 0.9 and not known[found == UNKNOWN].any()
    layer = geopandas.read_file("out/changes.gpkg")
    codes = layer["type"].map({"new": 1, "demolished": 2, "replaced": 3})
    with rasterio.open("out/change.tif") as raster:
        drawn = rasterize(zip(layer.geometry, codes, strict=True), raster.shape, transform=raster.transform)
    assert np.count_nonzero((change != drawn) & known) < 0.01 * np.count_nonzero(drawn[known])
    for layer, image in zip(("before", "after"), shown, strict=True):
        difference = mosaic(dataset, layer)[whole][known].astype(int) - image[known]
        assert np.abs(difference).max() <= 1  # reprojection rounds a little differently in each window
    assert train("mine", "m.safetensors", init="shipped", **QUICK).starting_f1 > 85


def test_ground_that_detect_did_not_look_at_is_not_taken_for_unchanged(labelled):
    detect("before.tif", "after.tif", "out", masks=vectors("cloud.gpkg", [WEST]), progress=False)
    shutil.copy("out/changes.gpkg", "copy.gpkg")
    for command in (
        changes_command(label="out/changes.gpkg"),
        [*changes_command(label="copy.gpkg"), "--mask=cloud.gpkg"],
    ):
        assert main([*command, "--overwrite"]) == 0
        change = mosaic(open_dataset("mine"))[:440, :440]
        assert (change[:, :220] == UNKNOWN).all() and (change[:, 220:] != UNKNOWN).all()


def test_the_types_of_corrected_changes(town, labelled):
    labelled.loc[:3, "type"] = ["Not observed", "unchanged", " REPLACED", "flickering"]
    labelled.rename(columns={"type": "Type"}).to_crs(4326).to_file("labels.gpkg")
    assert main(changes_command()) == 0
    change = mosaic(open_dataset("mine"))
    columns, rows = np.array(~TRANSFORM @ shapely.get_coordinates(labelled.centroid).T, int)
    assert change[rows, columns].tolist() == [UNKNOWN, 0, 3, UNKNOWN, *town.pair.change[rows, columns][4:]]


@pytest.mark.parametrize("types", ["absent", "changed", "one missing"])
def test_changes_without_types_make_a_binary_dataset(types, town, labelled):
    columns = {
        "absent": {},
        "changed": {"type": "changed"},
        "one missing": {"type": [None, *labelled["type"][1:]]},
    }
    label = vectors("untyped.gpkg", labelled.geometry, **{"id": range(len(labelled))} | columns[types])
    dataset = prepare("changes", "mine", before="before.tif", after="after.tif", label=label)
    assert dataset.info.task == "binary"
    assert np.array_equal(mosaic(dataset)[:440, :440], untyped(town.pair.change))
    assert any("so the dataset is binary" in note for note in dataset.notes) == (types == "one missing")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda row: row.update(Type=row["type"].upper()), None),
        (lambda row: row.update(Type="house"), "type and Type, which disagree"),
        (lambda row: row.update(type="demolishd"), "Did you mean 'demolished'"),
    ],
)
def test_doubtful_type_columns(edit, message, labelled, capsys):
    labelled.to_crs(4326).to_file("labels.geojson")
    edit_geojson("labels.geojson", lambda features: [edit(feature["properties"]) for feature in features])
    assert main(changes_command(label="labels.geojson")) == (1 if message else 0)
    assert message in capsys.readouterr().err if message else open_dataset("mine").info.task == "type"


def test_plain_pictures_in_another_band_order_with_a_label_raster(town, capsys):
    for name, layer in {
        "a": town.pair.before,
        "b": town.pair.after[..., ::-1],
        "label": town.pair.change,
    }.items():
        write_raster(Path(f"{name}.png"), layer)
    command = [*changes_command("a.png", "b.png", "label.png"), "--bands", "1,2,3/3,2,1"]
    assert main(command) == 1 and "--gsd" in capsys.readouterr().err
    assert main([*command, "--gsd", "0.5"]) == 0
    dataset = open_dataset("mine")
    assert np.array_equal(mosaic(dataset)[:440, :440], town.pair.change)
    assert np.array_equal(mosaic(dataset, "after")[:440, :440], town.pair.after)


def sensor_files(town, coarse):
    """For each date a folder with a fine image and 16-bit coarse ones. `coarse` gives their names and bands."""
    dates = []
    for date, image in {"before": town.pair.before, "after": town.pair.after}.items():
        means = 1000 + 40 * image.reshape(110, 4, 110, 4, 3).mean((1, 3))
        files = [geotiff(f"{date}/z_fine.tif", image[..., 0] if "ms" in coarse else image)]
        for name, bands in coarse.items():
            place = TRANSFORM @ Affine.scale(4)
            files.append(geotiff(f"{date}/{name}.tif", means[..., bands].astype(np.uint16), transform=place))
        dates.append(files)
    geotiff("label.tif", town.pair.change)
    return dates


@pytest.mark.parametrize(
    ("coarse", "bands"),
    [
        ({"T33_B11_20m": [0], "T33_B08_10m": [1]}, ("red", "green", "blue", "B11", "B8")),
        ({"heat": [0], "radar": [2]}, ("red", "green", "blue", "band1", "band1-3")),
        ({"ms": [0, 1, 2, 1]}, ("band1", "red", "green", "blue", "nir")),
    ],
    ids=["named", "unnamed", "pan and colour"],
)
def test_what_prepare_sensors_reads_detect_reads(coarse, bands, town, monkeypatch):
    before, after = sensor_files(town, coarse)
    options = {"label": "label.tif", "gsd": 0.5, "keep_unchanged": True}
    dataset = prepare("sensors", "mine", before=before, after=after, **options)
    assert dataset.info.bands == bands
    weights = train("mine", "m.safetensors", "unet", pretrained=False, **QUICK).weights
    known = mosaic(dataset)[:440, :440] != UNKNOWN
    assert known.mean() > 0.95
    for dates in [(before, after), ("before", "after")]:
        for layer, image in zip(
            ("before", "after"), network_inputs(monkeypatch, *dates, weights), strict=True
        ):
            assert np.array_equal(mosaic(dataset, layer)[:440, :440][known], image[known])
    assert set(
        prepare("sensors", "folders", before=["before"], after=["after"], **options).info.bands
    ) == set(bands)


def test_unnamed_bands_in_an_order_that_a_folder_would_not_have_are_refused(town):
    before, after = sensor_files(town, {"radar": [2], "heat": [0]})
    with pytest.raises(InputError, match=r"List them as: z_fine\.tif, heat\.tif, radar\.tif"):
        prepare("sensors", "mine", before=before, after=after, label="label.tif")


def test_the_tutorial_runs_again_on_a_user_s_footprints_and_writes_to_no_input(town):
    (_, before, stood), (_, after, stands) = dated(town)
    earlier_run = Path("mine/run-1/mine.safetensors")
    earlier_run.parent.mkdir(parents=True)
    earlier_run.write_text("weights to keep")
    existing = {path: path.read_bytes() for path in Path().rglob("*.*")}
    parameters = {
        "before": str(before),
        "after": str(after),
        "footprints_before": stood,
        "footprints_after": stands,
    }
    parameters |= {"out": "mine", "recipe": QUICK["recipe"]}
    papermill.execute_notebook(ROOT / "nbs/tutorials/your_labels.ipynb", None, parameters, progress_bar=False)
    assert all(path.read_bytes() == content for path, content in existing.items())
    assert read_card("mine/run-2/mine.safetensors").trained_on == "my-town"
    assert Path("mine/run-2/result/changes.gpkg").is_file() and not Path("mine/run-2/sample").exists()
