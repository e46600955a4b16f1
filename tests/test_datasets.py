"""Tiles as people save them: the same dataset, or a refusal that names the file."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from affine import Affine
from dataset_helpers import PAIRS, by_name, load, network_inputs, save, save_flat
from helpers import geotiff, sensor
from PIL import Image

from bctd_nb import open_dataset, train
from bctd_nb.data.pairs import NEW, SPLITS, UNKNOWN, colour_change
from bctd_nb.data.rasters import read_raster, write_raster
from bctd_nb.data.town import TRANSFORM
from bctd_nb.errors import InputError
from bctd_nb.models.cards import read_card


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


def test_16_bit_tiles_look_the_same_in_training_and_detection(monkeypatch):
    save(image=sensor, place="{split}/{part}/{name}.tif")
    trained = train(
        "tiles",
        "m.safetensors",
        "unet",
        pretrained=False,
        recipe="epochs=1, steps=1, crop=64",
        progress=False,
    )
    assert read_card(trained.weights).scaling == load().info.scaling is not None
    for pair in load():
        files = (f"tiles/{pair.split}/{part}/{pair.name}" for part in "AB")
        before, after = network_inputs(monkeypatch, *files, trained.weights, gsd=0.5)
        assert np.array_equal(before, pair.before) and np.array_equal(after, pair.after)


def test_dates_in_different_units_are_each_scaled_as_in_detection():
    save(place="{split}/{part}/{name}.tif")
    for pair in PAIRS:
        write_raster(Path(f"tiles/{pair.split}/A/{pair.name}.tif"), pair.before / np.float32(255))
        write_raster(Path(f"tiles/{pair.split}/B/{pair.name}.tif"), pair.after * np.float32(16))
    assert load().info.scaling is None
    for ours, pair in zip(by_name(load()), PAIRS, strict=True):
        assert np.array_equal(ours.before, pair.before) and np.array_equal(ours.after, pair.after)


def test_a_collar_is_unknown_but_a_labelled_white_roof_is_not():
    save()
    for name, label in [("town-0", 0), ("town-1", NEW)]:
        pair = PAIRS[int(name[-1])].map(np.copy)
        pair.after[:, :64] = 255
        pair.change[:, :64] = label
        write_raster(Path(f"tiles/train/B/{name}.png"), pair.after)
        write_raster(Path(f"tiles/train/label/{name}.png"), colour_change(pair.change))
    with pytest.warns(UserWarning, match="fill was found in 1 of the images"):
        collar, roof, *_ = by_name(load())
    assert (collar.change[:, :64] == UNKNOWN).all() and (collar.change[:, 70:] != UNKNOWN).all()
    assert (roof.change[:, :64] == NEW).all()


def test_a_cached_folder_is_opened_without_reading_any_raster(monkeypatch):
    save()
    fingerprint = load().fingerprint
    monkeypatch.setattr("rasterio.open", lambda name, *_, **__: pytest.fail(f"{name} was read again"))
    assert load().fingerprint == fingerprint


@pytest.mark.parametrize("file", ["index.json", "pixels-*.bin"])
def test_a_damaged_cache_is_redone(file):
    save()
    (path,) = load().path.parent.glob(file)
    path.write_bytes(path.read_bytes()[:100])
    assert np.array_equal(by_name(load())[3].after, PAIRS[3].after)


LISTED = {"train": [0, 1, 2], "val": [3], "test": [4]}
LISTS = {
    "{split}.txt": ("", "town-{n}\n"),
    "{split}_list.txt": ("", "A/town-{n}.png B/town-{n}.png label/town-{n}.png\r\n"),
    "list/{split}list.txt": ("# exported 2024-05-01\n\n", "A\\TOWN-{n}.PNG\n"),
    "{split}.csv": ("\ufeff,before,after\n", '{n},"A/town-{n}.png","B/town-{n}.png"\n'),
    "splits/city_{split}.csv": ("Tiles of the city;\nname;area\n", "town-{n};12,5\n;\n"),
    "ImageSets/Change/{split}.txt": ("", " town-{n} \n"),
}


def assert_listed_splits_hold():
    for _ in ("decoded", "cached"):
        with pytest.warns(UserWarning, match=r"Left out 1 of 6 pairs .* town-5\.png"):
            splits = {pair.name: pair.split for pair in load()}
    assert splits == {f"town-{n}.png": split for split, numbers in LISTED.items() for n in numbers}


@pytest.mark.parametrize("file", LISTS)
def test_lists_of_splits_are_honoured_and_the_unlisted_counted(file):
    save_flat()
    Path("tiles/train_log.txt").write_text("epoch 1, loss 0.5\n")
    header, line = LISTS[file]
    for split, numbers in LISTED.items():
        path = Path("tiles", file.format(split=split))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((header + "".join(line.format(n=n) for n in numbers)).encode())
    assert_listed_splits_hold()


@pytest.mark.parametrize("file", ["splits.csv", "train_val_test.json"])
def test_one_file_may_list_every_split(file):
    save_flat()
    lists = {split: [f"town-{n}" for n in numbers] for split, numbers in LISTED.items()}
    rows = [f"{name},{split.title()}" for split, names in lists.items() for name in names]
    Path("tiles", file).write_text(
        json.dumps(lists) if file.endswith("json") else "\n".join(["tile,set", *rows])
    )
    assert_listed_splits_hold()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.txt": "town-9\ntown-1"}, "lists 'town-9', and there is no such pair"),
        ({"train.csv": "image,label\n", "test.csv": ""}, "names no pair"),
        ({"train.csv": "town-1", "test.csv": "town-1"}, "a leak"),
        ({"train.txt": "town-1", "train_list.txt": "town-2"}, "list different pairs"),
        ({"train.txt": "town-0\ntown-1", "test.txt": "town-2".encode("utf-16").decode("latin-1")}, "UTF-8"),
    ],
)
def test_lists_that_cannot_be_right_are_refused(files, message):
    save_flat()
    for name, text in files.items():
        Path("tiles", name).write_bytes(text.encode("latin-1"))
    with pytest.raises(InputError, match=message):
        load()


def test_a_list_finds_names_whose_accents_are_stored_as_on_a_mac():
    save_flat(numbers=[0])
    for path in list(Path("tiles").glob("*/*.png")):
        path.rename(path.with_stem("cafe\u0301"))
    Path("tiles/test.txt").write_text("caf\u00e9.png", encoding="utf-8")
    assert [pair.split for pair in load()] == ["test"]


def test_a_list_may_not_contradict_the_folders():
    save()
    Path("tiles/test.txt").write_text("town-3\ntown-1\n")
    with pytest.raises(InputError, match="town-1 for test, but it lies in the folder of another split"):
        load()


def erase_change(paths):
    for path in paths:
        write_raster(path, np.zeros((160, 160), np.uint8))


@pytest.mark.parametrize(("folder", "splits"), [("tiles", set(SPLITS)), ("tiles/train", {"train", "val"})])
def test_dealt_splits_all_hold_change(folder, splits):
    save_flat(folder, range(12))
    labels = sorted(Path(folder, "label").iterdir())
    erase_change(labels[3:])
    assert {entry.split for entry in load().entries if entry.changed} == splits
    erase_change(labels[1:])
    with pytest.raises(InputError, match="change in 1 of 12 places"):
        load()


def test_a_given_validation_split_without_change_is_refused():
    save()
    erase_change(Path("tiles/val/label").iterdir())
    with pytest.raises(InputError, match="no pair of the val split holds any change"):
        load()


def test_levir_cd_is_binary_data_by_name_and_by_path(samples):
    named = open_dataset("levir-cd", data=str(samples))
    assert (named.info.task, named.info.gsd, set(named.statistics())) == ("binary", 0.5, set(SPLITS))
    assert open_dataset(samples / "levir-cd").fingerprint == named.fingerprint
    pair = named.split("val")[0]
    assert np.array_equal(pair.before, read_raster(samples / "levir-cd/val/A" / pair.name))
    assert np.array_equal(pair.change, read_raster(samples / "levir-cd/val/label" / pair.name)[..., 0] > 127)
