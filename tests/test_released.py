"""What people stored or wrote with the first release still opens and runs."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, disagreement, labels_of
from nbdev.test import test_nb as run_notebook

from bctd_nb import evaluate, load_model, open_dataset
from bctd_nb.cli import main
from bctd_nb.experiments.records import load_records
from bctd_nb.experiments.specs import RunSpec
from bctd_nb.models.registry import snapshot_registrations

RELEASED = ROOT / "tests/released"


@pytest.fixture
def dataset():
    return open_dataset(shutil.copytree(RELEASED / "dataset", "dataset"))


@pytest.mark.parametrize("name", ["snunet", "bctdnet_s"])
def test_a_checkpoint_computes_what_it_did(name, dataset):
    pair = dataset[0]
    images = (torch.tensor(image).permute(2, 0, 1)[None] / 255 for image in (pair.before, pair.after))
    logits = load_model(RELEASED / f"{name}.safetensors")(*images).change.detach()[0, :, ::8, ::8]
    np.testing.assert_allclose(logits, np.load(RELEASED / "logits.npz")[name], atol=2e-3)


def test_the_record_still_belongs_to_its_dataset_and_checkpoint(dataset):
    (record,) = load_records(RELEASED / "runs")
    assert RunSpec(**record.spec).key(dataset.fingerprint) == record.key
    scores = evaluate(RELEASED / "snunet.safetensors", dataset).loc["pixels (pooled)"]
    counts = scores.loc[["new", "demolished"], ["tp", "fp", "fn"]].to_numpy(float)
    assert record.counts.sum() > 100
    np.testing.assert_allclose(counts, record.counts.sum(0), atol=15)


@pytest.mark.parametrize("suffix", ["onnx", "safetensors"])
def test_the_shipped_model_still_detects(suffix, files, town):
    weights = shutil.copyfile(RELEASED / f"bctdnet_s.{suffix}", f"model.{suffix}")
    assert disagreement(labels_of(*files[:2], weights=weights), town.pair.change) < 0.3


@pytest.mark.parametrize("path", sorted(RELEASED.glob("nbs/**/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_after_the_changelog_s_one_step(path, monkeypatch, request):
    request.addfinalizer(snapshot_registrations().restore)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    shutil.copyfile(RELEASED / "settings.ini", "settings.ini")
    upgraded = path.read_text(encoding="utf-8").replace("from bctd_nb.evaluate import", "from bctd_nb import")
    Path(path.name).write_text(upgraded, encoding="utf-8")
    assert run_notebook(Path(path.name).resolve(), profile=False)[0]


def test_a_workspace_is_brought_up_to_date_and_keeps_its_edits(capsys):
    shutil.copytree(RELEASED / "nbs", "nbs")
    shutil.copyfile(RELEASED / "settings.ini", "settings.ini")
    edited = Path("nbs/tutorials/your_labels.ipynb")
    mine = edited.read_bytes().replace(b"my-town", b"springfield")
    edited.write_bytes(mine)

    assert main(["init"]) == 0
    assert "4 updated" in capsys.readouterr().out
    assert edited.read_bytes() == mine
    for name in ("settings.ini", "nbs/index.ipynb", "nbs/tutorials/your_labels.new.ipynb"):
        assert Path(name).read_bytes() == (ROOT / name.replace(".new", "")).read_bytes()

    # Once the newer version has been offered, it is not offered again.
    edited.with_stem("your_labels.new").unlink()
    assert main(["init"]) == 0
    assert not list(Path().rglob("*.new.*")) and edited.read_bytes() == mine
