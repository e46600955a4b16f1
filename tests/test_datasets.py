"""Training data as people save it: the same dataset, or a refusal that names the file."""

import shutil
import zipfile
from pathlib import Path

import geopandas
import numpy as np
import pytest
import shapely
from affine import Affine
from helpers import geotiff
from PIL import Image

from bctd_nb.cli import main
from bctd_nb.data.catalogue import open_dataset
from bctd_nb.data.datasets.ms_hs_bcd import download
from bctd_nb.data.pairs import colour_change
from bctd_nb.data.prepare import prepare
from bctd_nb.data.rasters import write_raster
from bctd_nb.data.town import CRS, TRANSFORM, town_pairs
from bctd_nb.errors import InputError
from bctd_nb.experiments.own_data import train
from bctd_nb.models.cards import read_card

PAIRS = list(town_pairs(160, (2, 1, 1)))


def save(
    label=lambda pair: colour_change(pair.change),
    image=lambda image: image,
    place="{split}/{part}/{name}.png",
    parts=("A", "B", "label"),
):
    for pair in PAIRS:
        for part, layer in zip(parts, (image(pair.before), image(pair.after), label(pair)), strict=True):
            path = Path("tiles", place.format(part=part, **vars(pair)))
            path.parent.mkdir(parents=True, exist_ok=True)
            layer.save(path) if isinstance(layer, Image.Image) else write_raster(path, layer)


def load():
    return open_dataset("tiles", Path(), Path("cache"))


def by_name(dataset):
    return sorted(dataset, key=lambda pair: pair.name)


MASKS = {
    "0/1": lambda mask: mask,
    "0/255": lambda mask: mask * np.uint8(255),
    "1-bit": lambda mask: Image.fromarray(mask > 0),
    "palette": lambda mask: Image.fromarray(mask * np.uint8(255)).quantize(2),
    "RGB": lambda mask: np.dstack([mask * np.uint8(255)] * 3),
    "RGB 0/1": lambda mask: np.dstack([mask] * 3),
    "16-bit": lambda mask: mask * np.uint16(65535),
}


@pytest.mark.parametrize("encoding", MASKS)
def test_every_mask_encoding_gives_the_same_labels(encoding):
    save(lambda pair: MASKS[encoding](np.uint8(pair.change > 0)))
    assert load().info.task == "binary"
    assert all(
        (ours.change == (pair.change > 0)).all() for ours, pair in zip(by_name(load()), PAIRS, strict=True)
    )


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"place": "{part}/{split}/{name}.tif"},
        {"parts": ("Before", "AFTER", "Masks")},
        {"label": lambda pair: pair.change},
    ],
    ids=["colours", "splits inside", "spelling", "class values"],
)
def test_typed_layouts_give_the_same_dataset(layout):
    save(**layout)
    for folder in [path for path in Path("tiles").rglob("*") if path.is_dir()]:
        for stray in (".DS_Store", "Thumbs.db", "._town-0.png"):
            (folder / stray).touch()
    for ours, pair in zip(by_name(load()), PAIRS, strict=True):
        assert (
            ours.split == pair.split
            and (ours.change == pair.change).all()
            and (ours.before == pair.before).all()
        )


def test_any_format_and_band_count_trains():
    save(
        image=lambda image: image[..., [0, 1, 2, 0, 1, 2, 0]] * np.float32(39.2),
        place="{split}/{part}/{name}.tif",
    )
    assert np.abs(by_name(load())[0].after[..., 3:6].astype(int) - PAIRS[0].after).max() <= 1
    trained = train(
        "tiles", "seven.safetensors", pretrained=False, recipe="epochs=1, steps=1, crop=64", progress=False
    )
    assert len(read_card(trained.weights).bands) == 7


def _overlapping():
    for part in ("A", "B", "label"):
        Image.open(f"tiles/train/{part}/town-0.png").crop((20, 30, 160, 160)).save(
            f"tiles/test/{part}/town-9.png"
        )


FAULTS = {
    r"town-1\.png has no partner": lambda: Path("tiles/train/B/town-1.png").unlink(),
    r"town-1\.png is \(80, 160\)": lambda: write_raster(
        Path("tiles/train/B/town-1.png"), PAIRS[1].after[:80]
    ),
    r"label of .*town-1\.png is \(80, 160\)": lambda: write_raster(
        Path("tiles/train/label/town-1.png"), colour_change(PAIRS[1].change[:80])
    ),
    r"town-1\.png: unknown label colour \(0, 0, 255\)": lambda: Image.new("RGB", (160, 160), "blue").save(
        "tiles/train/label/town-1.png"
    ),
    r"town-1\.png.*mask without types": lambda: Image.new("RGB", (160, 160), "white").save(
        "tiles/train/label/town-1.png"
    ),
    r"town-1\.png cannot be read": lambda: Path("tiles/train/A/town-1.png").write_bytes(b"\x89PNG"),
    r"town-1\.png has 1 band": lambda: write_raster(
        Path("tiles/train/A/town-1.png"), PAIRS[1].before[..., 0]
    ),
    r"town-3\.png.*a leak|a leak.*town-3": lambda: shutil.copy(
        "tiles/train/A/town-0.png", "tiles/test/A/town-3.png"
    ),
    r"town-9\.png.*a leak": _overlapping,
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_data_is_refused_before_training(message, monkeypatch):
    save()
    load()  # an earlier, good copy in the cache must not hide the edit
    FAULTS[message]()
    monkeypatch.setattr("lightning.Trainer.fit", lambda *_, **__: pytest.fail("training started"))
    with pytest.raises(InputError, match=message):
        train("tiles", "model.safetensors", pretrained=False)


def test_tiles_that_overlap_on_the_map_are_a_leak():
    for pair, left in zip(PAIRS, (0, 160, 320, 400), strict=True):
        for part, layer in {"A": pair.before, "B": pair.after, "label": pair.change}.items():
            geotiff(
                f"tiles/{pair.split}/{part}/{pair.name}.tif",
                layer,
                transform=TRANSFORM @ Affine.translation(left, 0),
            )
    with pytest.raises(InputError, match=r"town-[23]\.tif.*overlaps.*town-[23]\.tif"):
        load()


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


def test_downloading_unpacks_or_says_what_to_do():
    with zipfile.ZipFile("archive.zip", "w") as archive:
        archive.writestr("repository-1234/Readme.txt", "hello")
    assert (
        download(Path("here"), Path("archive.zip").absolute().as_uri()) / "Readme.txt"
    ).read_text() == "hello"
    with pytest.raises(InputError, match="--source"):
        download(Path("here"), Path("absent.zip").absolute().as_uri())


def test_a_dataset_packed_in_format_1_opens():
    Path("old").mkdir()
    Path("old/pixels-0.bin").write_bytes(bytes([10, 11, 20, 21, 0, 2, 0, 1, 255, 0]))
    Path("old/index.json").write_text(
        """{"format_version": 1, "fingerprint": "0", "file": "pixels-0.bin", "info": {"title": "Old", "task": "type",
        "bands": ["grey"], "gsd": 0.5, "tile": 256, "both_directions": false, "note": ""}, "entries": [{"name": "a",
        "split": "train", "block": "", "offset": 0, "height": 1, "width": 2, "pixels": {"labelled": 2}}]}"""
    )
    (pair,) = open_dataset("old", Path(), Path("cache"))
    layers = (pair.before, pair.after, pair.change, *pair.footprints)
    assert [layer.ravel().tolist() for layer in layers] == [[10, 11], [20, 21], [0, 2], [0, 1], [255, 0]]
