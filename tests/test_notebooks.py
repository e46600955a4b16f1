"""Every example in every notebook, in this process so that torch is imported once."""

import json
import shutil
import sys
from pathlib import Path

import geopandas
import papermill
import pytest
from helpers import ROOT
from nbdev.test import test_nb as run_notebook

from bctd_nb.models.registry import snapshot_registrations

NOTEBOOKS = sorted(path for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts)
PARAMETERISED = [path for path in NOTEBOOKS if path.parent.name == "paper"]  # `bctd reproduce` runs these


@pytest.mark.parametrize(
    "path", [path for path in NOTEBOOKS if path not in PARAMETERISED], ids=lambda path: path.stem
)
def test_examples_hold(path, monkeypatch, request):
    request.addfinalizer(snapshot_registrations().restore)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    if path.relative_to(ROOT).parts[1] != "api":  # the tour and the tutorials keep what they make
        path = Path(shutil.copy(path, Path.cwd()))
    assert run_notebook(path, profile=False)[0]


def test_your_imagery_runs_on_a_real_delivery_and_only_reads_it(samples):
    delivery = Path(shutil.copytree(samples / "joplin", "joplin")).resolve()

    def content():
        return {path: path.is_file() and path.read_bytes() for path in delivery.rglob("*")}

    delivered = content()
    paths = {"before": str(delivery / "pre"), "after": str(delivery / "post"), "out": "result"}
    papermill.execute_notebook(
        ROOT / "nbs/tutorials/your_imagery.ipynb", "run.ipynb", paths, progress_bar=False
    )
    assert content() == delivered
    assert (geopandas.read_file("result/changes.gpkg")["type"] == "demolished").sum() > 20


@pytest.mark.parametrize("path", PARAMETERISED, ids=lambda path: path.stem)
def test_parameters_stay_tagged(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    (tagged,) = [cell for cell in cells if cell["metadata"].get("tags") == ["parameters"]]
    assert len(papermill.inspect_notebook(path)) == len(tagged["source"])  # papermill can read every line
