"""Exported ONNX models, and the engines that `detect` chooses between."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import disagreement, geotiff, labels_of, refusal, summary_of
from hypothesis import given
from hypothesis import strategies as st

from bctd_nb import create_model, evaluate
from bctd_nb.cli import main
from bctd_nb.errors import InputError
from bctd_nb.files import content_hash
from bctd_nb.inference import export
from bctd_nb.inference.engines import load_engine
from bctd_nb.inference.onnx_engine import OnnxEngine
from bctd_nb.models.base import change_probabilities
from bctd_nb.models.cards import read_card, weights_path
from bctd_nb.models.checkpoints import save_model
from bctd_nb.training.devices import best_device

SHIPPED_GRAPH = weights_path().with_suffix(".onnx")


@pytest.fixture(scope="module")
def graph():
    return OnnxEngine(SHIPPED_GRAPH)


def test_a_float_graph_gives_pytorch_s_answers_at_any_size():
    torch.manual_seed(0)
    model = create_model("unet", 4, "binary").eval()
    save_model(model, Path("own.safetensors"), bands=("red", "green", "blue", "nir"), gsd=2.0)
    assert main(["export", "own.safetensors", "--out", "Own.ONNX"]) == 0
    graph = OnnxEngine(Path("Own.ONNX"))
    assert (
        graph.card == read_card("own.safetensors")
        and os.fsencode(sys.prefix) not in Path("Own.ONNX").read_bytes()
    )
    for size in [(32, 32), (70, 201)]:
        dates = torch.randint(256, (2, 1, 4, *size), dtype=torch.uint8)
        expected = change_probabilities(model(*dates / 255).change).detach().numpy() * 255
        assert np.ptp(expected) > 2 and np.abs(graph(*dates.numpy()) - expected).max() < 0.6


def test_an_8_bit_graph_detects_what_its_checkpoint_does(town):
    assert main(["export", "shipped", "--out", "small.onnx", "--int8", "synthetic"]) == 0
    before, after, _ = town.save(Path("town"))
    exact = labels_of(before, after, weights=shutil.copy(weights_path(), "."))
    assert summary_of()["weights"]["engine"].startswith("PyTorch")
    for weights in ("small.onnx", SHIPPED_GRAPH):
        assert disagreement(labels_of(before, after, weights=weights), exact) < 0.05


def test_a_graph_that_strays_is_not_written(monkeypatch):
    monkeypatch.setattr(export, "trace", lambda *_, **__: onnx.load(SHIPPED_GRAPH))
    model = create_model("bctdnet_s", task="type")
    model.head[2].weight.data += 1
    save_model(model, Path("other.safetensors"))
    Path("other.onnx").write_text("an earlier export")
    with pytest.raises(InputError, match="off PyTorch's answers"):
        export.export_onnx("other.safetensors", "other.onnx", overwrite=True)
    assert Path("other.onnx").read_text() == "an earlier export"
    with pytest.raises(InputError, match="not an ONNX model"):
        load_engine(Path("other.onnx"))


def test_an_onnx_model_of_another_checkpoint_is_not_taken_for_this_one(files):
    save_model(create_model("bctdnet_s", task="type"), Path("other.safetensors"))
    shutil.copy(SHIPPED_GRAPH, "other.onnx")
    labels_of(*files[:2], weights="other.safetensors")
    assert summary_of()["weights"]["engine"].startswith("PyTorch")


def test_a_damaged_card_is_one_message(files, capsys):
    model = onnx.load(SHIPPED_GRAPH)
    for entry in model.metadata_props:
        entry.value = entry.value[: len(entry.value) // 2]
    onnx.save(model, "damaged.onnx")
    assert "damaged.onnx" in refusal(
        capsys, "detect", *files[:2], "--out", "out", "--weights", "damaged.onnx"
    )


def test_an_onnx_model_can_be_scored_on_a_dataset():
    exact, rounded = (evaluate(weights, "synthetic")["f1"].iloc[0] for weights in ("shipped", SHIPPED_GRAPH))
    assert exact > 50 and rounded == pytest.approx(exact, abs=2)


def test_a_gpu_that_pytorch_cannot_use_gives_way_to_the_cpu(files, expected, monkeypatch):
    ones = torch.ones

    def too_old(*size, device=None, **options):
        if device == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return ones(*size, device=device, **options)

    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", too_old)
    best_device.cache_clear()
    with pytest.warns(UserWarning, match="cannot use the cuda device, so the CPU is used"):
        assert np.array_equal(labels_of(*files[:2]), expected)
    best_device.cache_clear()


def test_the_shipped_graph_is_of_the_shipped_checkpoint(graph):
    assert graph.metadata["checkpoint_sha256"] == content_hash(weights_path()) and graph.card == read_card()


@given(st.integers(0, 300), st.integers(0, 300), st.integers(1, 140), st.integers(1, 140))
def test_the_shipped_graph_keeps_both_guarantees(graph, town, top, left, height, width):
    part = town.pair.window(top, left, height, width)
    before, after = (np.moveaxis(image, -1, 0)[None] for image in (part.before, part.after))
    assert np.array_equal(graph(before, after), graph(after, before)[:, ::-1])
    assert graph(before, before).max() < 255 * 0.02


def test_batches_of_windows_give_the_answers_of_single_ones(town, monkeypatch):
    # As a GPU runs it, with an unobserved window in the middle of a batch.
    holed = town.pair.after.copy()
    holed[:, 90:360] = 0
    dates = geotiff("before.tif", town.pair.before), geotiff("after.tif", holed, nodata=0)
    checkpoint = Path(shutil.copy(weights_path(), ".")).resolve()
    single = labels_of(*dates, weights=checkpoint, window=64)
    engine, sizes = load_engine(checkpoint), []
    monkeypatch.setattr(engine, "batch", 4)
    monkeypatch.setattr(engine, "threads", 2)
    with engine.network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        batched = labels_of(*dates, weights=checkpoint, window=64)
    assert max(sizes) > 1 and sum(sizes) < 49
    assert np.array_equal(batched == 255, single == 255) and disagreement(batched, single) < 0.01


def test_without_a_gpu_detect_needs_no_torch_and_turns_telemetry_off(town):
    town.save(Path("town"))
    script = """
import os, sys
from bctd_nb import detect
assert "onnxruntime" not in sys.modules
result = detect("town/before.tif", "town/after.tif", "out")
assert result.summary["counts"]["new"] and "torch" not in sys.modules
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"PATH": "", "ORT_DISABLE_TELEMETRY": "0"},
        check=True,
    )
