import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from bctd_nb import detect
from bctd_nb.data.rasters import read_raster
from bctd_nb.data.town import make_town

# Tests run two at a time, and those that compare runs bit for bit need one order of summation.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


def pytest_sessionfinish():
    """Each notebook's shell collects garbage at exit, which would take minutes over all of them."""
    gc.freeze()


@pytest.fixture(scope="session")
def samples():
    """Real imagery, which the repository may not hold. data/README.md describes the folder."""
    folder = Path(os.environ.get("BCTD_SAMPLES", "absent")).resolve()
    if not folder.is_dir():
        pytest.skip("set BCTD_SAMPLES to a folder of real imagery")
    return folder


@pytest.fixture(scope="session")
def town():
    return make_town(seed=11, side=440)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    """No test sees the checkout's data or leaves work in it."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def files(town, tmp_path_factory):
    """The town's earlier image, later image and true labels."""
    return town.save(tmp_path_factory.mktemp("town"))


@pytest.fixture(scope="session")
def clean(files, tmp_path_factory):
    """What `detect` makes of them. Every other form of the same pair is held to this."""
    return detect(*files[:2], tmp_path_factory.mktemp("clean"), progress=False)


@pytest.fixture(scope="session")
def expected(clean):
    return read_raster(clean.folder / "change.tif")[..., 0]
