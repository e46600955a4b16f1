"""A name means one dataset, and preparing loses nothing."""

import shutil
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import pytest
from dataset_helpers import save_flat
from helpers import BCTD, kill_when

from bctd_nb import open_dataset, prepare
from bctd_nb.cli import main
from bctd_nb.data.datasets import ms_hs_bcd
from bctd_nb.data.datasets.ms_hs_bcd import download
from bctd_nb.errors import InputError


def folders(name, source, *options):
    return main(["prepare", "folders", "--name", name, "--source", source, *options])


def test_a_taken_name_is_refused_before_any_work(capsys):
    save_flat("first")
    save_flat("second", range(10, 15))
    assert folders("mine", "first") == 0
    assert folders("mine", "absent") == 1 and "--overwrite" in capsys.readouterr().err
    assert folders("mine", "second") == 1 and len(open_dataset("mine")) == 6
    assert folders("mine", "second", "--overwrite") == 0 and len(open_dataset("mine")) == 5
    assert len(list(Path("data/mine").glob("pixels*"))) == 1


def test_tiles_in_the_data_folder_are_not_hidden_by_another_dataset():
    save_flat("data/mine")
    save_flat("other", range(10, 15))
    assert folders("mine", "other") == 1 and len(open_dataset("mine")) == 6


def test_a_folder_that_is_prepared_under_its_own_name_is_one_dataset():
    save_flat("ds")
    assert folders("ds", "ds", "--gsd", "0.3") == 0
    for added, count in [([], 6), ([6, 7], 8)]:
        save_flat("ds", added)
        for name in ("ds", "ds/", "./ds", Path("ds").absolute(), "data/ds"):
            dataset = open_dataset(name)
            assert (dataset.info.gsd, len(dataset)) == (0.3, count)
    shutil.rmtree("ds")
    assert len(open_dataset("ds")) == 6


def test_a_name_that_could_mean_two_datasets_is_refused():
    save_flat("tiles")
    assert folders("ds", "tiles") == 0
    Path("ds/weights").mkdir(parents=True)  # a folder that is no dataset is no rival
    assert len(open_dataset("ds")) == 6
    save_flat("ds", range(10, 15))
    with pytest.raises(InputError, match=r"could be the folder \./ds or the prepared dataset"):
        open_dataset("ds")
    assert (len(open_dataset("./ds")), len(open_dataset("data/ds"))) == (5, 6)


def test_tiles_that_are_added_after_preparing_in_place_are_seen():
    save_flat("data/ds")
    assert folders("ds", "data/ds", "--gsd", "0.3") == 0
    assert open_dataset("ds").path.parent == Path("data/ds").absolute()
    save_flat("data/ds", range(6, 30))
    Path("data/ds").rename("moved")
    dataset = open_dataset("moved")
    assert (len(dataset), dataset.info.gsd) == (30, 0.3)


@pytest.mark.parametrize(
    "option", ["--gsd=inf", "--gsd=nan", "--gsd=0", "--gsd=-1", "--tile=0", "--tile=1000000", "--seed=-1"]
)
@pytest.mark.parametrize(
    "command",
    [
        "town --date 2019 a.tif a.gpkg --date 2020 b.tif b.gpkg",
        "sensors --before a.tif --after b.tif --label a.gpkg",
        "changes --before a.tif --after b.tif --label a.gpkg",
    ],
    ids=lambda command: command.split()[0],
)
def test_impossible_options_are_refused_before_any_file_is_read(command, option, capsys):
    assert main(["prepare", *command.split(), "--name", "mine", option]) == 1
    assert f"{option[2:].split('=')[0]} is " in capsys.readouterr().err
    assert not Path("data").exists()


def test_impossible_options_of_folders_are_refused(capsys):
    save_flat()
    assert folders("mine", "tiles", "--gsd", "inf") == 1 and "gsd is inf" in capsys.readouterr().err
    with pytest.raises(InputError, match="Did you mean 'source'"):
        prepare("folders", "mine", source="tiles", sorce="tiles")


@pytest.mark.parametrize("text", ["", '{"format_version": 2, "info": {"ti', "[]", '{"format_version": 1}'])
def test_a_damaged_prepared_dataset_says_how_to_mend_it(text, capsys):
    save_flat()
    assert folders("mine", "tiles") == 0
    Path("data/mine/index.json").write_text(text)
    assert main(["evaluate", "shipped", "mine"]) == 1
    assert "index.json is damaged" in (message := capsys.readouterr().err) and "--overwrite" in message
    assert folders("mine", "tiles", "--overwrite") == 0 and len(open_dataset("mine")) == 6


def test_a_killed_prepare_leaves_nothing_hidden_and_nothing_for_good():
    save_flat()
    for number in range(600):  # enough to be killed halfway
        for part in ("A", "B", "label"):
            shutil.copy(f"tiles/{part}/town-0.png", f"tiles/{part}/copy-{number}.png")
    unfinished = Path("data/mine/pixels.unfinished")
    kill_when(
        lambda: unfinished.exists() and unfinished.stat().st_size,
        *["prepare", "folders", "--name", "mine", "--source", "tiles"],
    )
    assert not any(path.stat().st_size > 1000 for path in Path("data/mine").glob(".*"))
    with pytest.raises(InputError, match="`bctd prepare` that has finished"):
        open_dataset("mine")

    for path in Path("tiles").glob("*/copy-*"):
        path.unlink()
    Path("data/mine/.0123abcd.pixels.bin").write_bytes(b"as version 0.1 left it")
    assert folders("mine", "tiles") == 0
    assert list(Path("data/mine").glob("*pixels*")) == [Path("data/mine", open_dataset("mine").path.name)]


def test_notes_reach_the_terminal():
    save_flat()
    Path("tiles/train.txt").write_text("town-0\ntown-1\ntown-2\n")
    command = [*BCTD, "prepare", "folders", "--name", "mine", "--source", "tiles"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr.startswith("bctd: mine: Left out 3 of 6 pairs") and "train: 2 pairs" in done.stdout


def test_a_prepared_dataset_opens_without_torch_or_gis_libraries():
    save_flat()
    prepare("folders", "mine", source="tiles")
    code = """
import sys
from bctd_nb import open_dataset
assert open_dataset("mine")[0].before.shape == (160, 160, 3)
assert not {"torch", "rasterio", "geopandas"} & set(sys.modules)
import bctd_nb.data.prepare, bctd_nb.data.town, bctd_nb.data.datasets.changes
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("name", "fingerprint"), [("synthetic", "56ccbffd97d5"), ("synthetic-bands", "f6cbe9496ed9")]
)
def test_the_synthetic_sets_keep_their_fingerprints(name, fingerprint):
    assert open_dataset(name).fingerprint == fingerprint


def test_a_download_is_packed_and_then_removed(samples, monkeypatch):
    with zipfile.ZipFile("archive.zip", "w") as archive:
        for path in (samples / "ms-hs-bcd").rglob("*.png"):
            archive.write(path, path.relative_to(samples))
    monkeypatch.setattr(ms_hs_bcd, "download", partial(download, url=Path("archive.zip").absolute().as_uri()))
    Path("scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", "scratch")
    assert prepare("ms-hs-bcd").fingerprint == open_dataset("ms-hs-bcd", samples).fingerprint
    assert not list(Path("scratch").iterdir())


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
