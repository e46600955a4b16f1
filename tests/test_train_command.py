"""`bctd train`, as a user runs it."""

import os
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import BCTD, geotiff, kill_when, refusal, wait_until

from bctd_nb import create_model, detect, evaluate, find_buildings, load_model, open_dataset, train
from bctd_nb.cli import main
from bctd_nb.data.rasters import read_raster, write_raster
from bctd_nb.data.town import TRANSFORM, town_pairs
from bctd_nb.models.cards import read_card
from bctd_nb.models.checkpoints import save_model

TINY = ["train", "synthetic", "--model", "snunet", "--arguments", "width=4"]
BRIEF = "epochs=1,steps=2,crop=64,batch_size=2"


def tiles(pairs, folder="tiles"):
    """Plain PNG tiles with change labels only, as most people have them."""
    for pair in pairs:
        for part, layer in {"A": pair.before, "B": pair.after, "label": pair.change}.items():
            write_raster(Path(folder, pair.split, part, f"{pair.name}.png"), layer)
    return folder


def test_a_killed_run_ends_where_an_uninterrupted_one_does():
    # ChangeFormer has dropout and stochastic depth, so random state matters as well as data order.
    command = ["train", "synthetic", "--model", "changeformer", "--arguments", "width=8"]
    command += ["--recipe", "epochs=4,steps=3,crop=64,batch_size=2"]
    assert main([*command, "--out", "whole.safetensors"]) == 0
    command += ["--out", "killed.safetensors"]
    kill_when(lambda: any(Path("work").glob("training/*/resume.ckpt")), *command)
    assert not Path("killed.safetensors").exists()
    resumed = subprocess.run([*BCTD, *command], capture_output=True, text=True, check=True)

    assert "Epoch 1 of 4" not in resumed.stdout and "Epoch 4 of 4" in resumed.stdout
    whole, killed = (load_model(f"{name}.safetensors").state_dict() for name in ("whole", "killed"))
    assert all(torch.equal(whole[key], killed[key]) for key in whole)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_gives_its_status_and_a_damaged_checkpoint_is_redone(number, status):
    command = [*TINY, "--recipe", "epochs=12,steps=2,crop=64,batch_size=2", "--out", "model.safetensors"]
    with subprocess.Popen(
        [*BCTD, *command],
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        wait_until(lambda: any(Path("work").glob("training/*/resume.ckpt")), process)
        process.send_signal(number)
    assert process.returncode == status and not Path("model.safetensors").exists()

    (checkpoint,) = Path("work").glob("training/*/resume.ckpt")
    os.truncate(checkpoint, checkpoint.stat().st_size // 2)
    assert main(command) == 0 and len(pd.read_csv("model.log.csv")) == 12


def test_a_slurm_job_s_other_tasks_are_left_alone(monkeypatch):
    for name, value in {"NTASKS": "4", "JOB_NAME": "job", "PROCID": "2", "LOCALID": "2"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert main([*TINY, "--recipe", BRIEF, "--out", "model.safetensors"]) == 0
    assert read_card("model.safetensors").name == "snunet"


def test_existing_weights_are_kept_unless_overwritten(capsys):
    Path("model.safetensors").write_text("a week of training")
    command = [*TINY, "--recipe", BRIEF, "--out", "model.safetensors"]
    assert "--overwrite" in refusal(capsys, *command) and not Path("work").exists()
    assert Path("model.safetensors").read_text() == "a week of training"
    assert main([*command, "--overwrite"]) == 0 and read_card("model.safetensors").name == "snunet"


@pytest.mark.parametrize(
    "setting", ["warmup=500", "change_bias=70", "paste=5", "weight_decay=-1", "noise=-3", "colour=nan"]
)
def test_an_impossible_setting_is_refused_by_name(setting, capsys):
    assert setting.split("=")[0] in refusal(capsys, *TINY, "--out", "model", "--recipe", setting)


@pytest.mark.parametrize("option", ["--seed=-1", "--devices=0"])
def test_an_impossible_option_is_refused_by_name(option, capsys):
    assert option[2:].split("=")[0] in refusal(capsys, *TINY, "--out", "model", option)


def test_msf_net_trains_on_one_sample_at_a_time():
    trained = train("synthetic", "model", "msf_net", arguments="width=8", recipe=f"{BRIEF[:-1]}1")
    assert np.isfinite(trained.history[0]["loss"])


def test_the_printed_score_is_that_of_the_saved_weights(monkeypatch, capsys):
    verdicts = iter([78, 61])

    def scripted(*_):
        hits = next(verdicts)
        return np.array([[[hits, 100 - hits, 100 - hits]]])

    monkeypatch.setattr("bctd_nb.training.module.validation_counts", scripted)
    assert main([*TINY, "--out", "model", "--recipe", "epochs=2,steps=1,crop=64,select_by=last"]) == 0
    assert capsys.readouterr().out.endswith("with a validation F1 of 61.0.\n")


def test_fine_tuning_on_plain_pictures_keeps_the_resolution(town, clean):
    trained = train(tiles(town_pairs(128, (2, 2, 0))), "tuned", init="shipped", recipe=BRIEF)
    fine = (
        geotiff(f"{name}.tif", image.repeat(5, 0).repeat(5, 1), transform=TRANSFORM @ TRANSFORM.scale(0.2))
        for name, image in [("before", town.pair.before), ("after", town.pair.after)]
    )
    result = detect(*fine, "out", weights=trained.weights, progress=False)
    assert result.summary["weights"]["engine"] == "ONNX Runtime"
    assert result.changes["area_m2"].sum() == pytest.approx(clean.changes["area_m2"].sum(), rel=0.25)


def test_tuning_that_does_no_better_keeps_the_starting_model():
    trained = train("synthetic", "tuned", init="shipped", recipe=f"{BRIEF},learning_rate=0.5")
    assert trained.tuned_f1 < trained.starting_f1 and "did no better" in str(trained)
    assert evaluate(trained.weights, "synthetic").equals(evaluate("shipped", "synthetic"))


def test_labels_that_omit_most_changes_are_pointed_out():
    def every_fifth_row(pair):
        return replace(pair, change=pair.change * (np.arange(256) < 51)[:, None].astype(np.uint8))

    pairs = [every_fifth_row(pair) if pair.split == "train" else pair for pair in town_pairs(256, (4, 1, 0))]
    with pytest.warns(UserWarning, match="that the starting model is sure of"):
        trained = train(tiles(pairs), "tuned", init="shipped", recipe=BRIEF)
    assert "--area" in str(trained)


def test_tuning_on_change_labels_alone_does_not_make_trees_buildings(files, town, monkeypatch):
    monkeypatch.setattr("bctd_nb.experiments.own_data.Trained.kept_start", False)
    recipe = "epochs=1,steps=40,crop=96,batch_size=4"
    trained = train(tiles(town_pairs(256, (4, 1, 0))), "tuned", init="shipped", recipe=recipe)
    find_buildings(files[1], "out", weights=trained.weights, progress=False)
    found = read_raster(Path("out/buildings.tif"))[..., 0] == 1
    assert (town.pair.buildings_after[found] == 1).mean() > 0.8
    assert found[town.pair.buildings_after == 1].mean() > 0.7


def test_a_starting_model_of_another_task_is_refused(capsys):
    save_model(create_model("unet", task="binary"), Path("binary.safetensors"))
    assert open_dataset("synthetic").info.task == "type"
    message = refusal(capsys, "train", "synthetic", "--out", "tuned", "--init", "binary.safetensors")
    assert "does not fit" in message
