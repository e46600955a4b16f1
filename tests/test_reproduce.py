"""Real sweeps through papermill, on a profile that trains for two steps."""

import json
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster
from helpers import BCTD, ROOT, labels_of, refusal, wait_until
from paper_helpers import (
    TINY_SETTINGS,
    binary_tiles,
    forbid_training,
    living_kernels,
    run_in_process,
    skip_rendering,
    stamps,
)

from bctd_nb import prepare, reproduce
from bctd_nb.cli import main
from bctd_nb.errors import InputError
from bctd_nb.experiments import notebooks
from bctd_nb.experiments.exhibit import tables_of
from bctd_nb.experiments.records import load_records
from bctd_nb.experiments.specs import RunSpec
from bctd_nb.experiments.studies.inventory import SCORE_TABLES
from bctd_nb.experiments.studies.items import all_items, select_items
from bctd_nb.experiments.sweep import Training, sweep
from bctd_nb.experiments.workspace import Workspace
from bctd_nb.training.recipe import Recipe

TABLE = "bctdnet/table08"
COMMAND = ["reproduce", "--profile", "tiny", "--only", TABLE]


@pytest.fixture(autouse=True)
def tiny_profile(in_empty_folder):
    Path("settings.ini").write_text(TINY_SETTINGS)


def small(seed, **recipe):
    return RunSpec(
        "synthetic", "snunet", {"width": 4}, Recipe(epochs=2, steps=2, crop=64, **recipe), seed=seed
    )


def own_copy(name, edit):
    """A workspace's copy of a paper notebook, in which `edit` has changed the text of each cell."""
    notebook = nbformat.read(ROOT / f"nbs/paper/{name}.ipynb", as_version=4)
    for cell in notebook.cells:
        cell.source = edit(cell.source)
    path = Path(f"nbs/paper/{name}.ipynb").resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, path)
    return path


def status_after(number, condition):
    """The command's exit status when it gets a signal as soon as the condition holds. Its kernel must end too."""
    # A test run in the background inherits an ignored SIGINT.
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([*BCTD, *COMMAND], preexec_fn=as_in_a_terminal) as process:
        wait_until(lambda: condition() and living_kernels(), process)
        kernels = living_kernels()
        process.send_signal(number)
    wait_until(lambda: all(map(has_ended, kernels)), seconds=1)
    return process.returncode


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_sweep_survives_signals_and_a_twin_and_never_trains_twice(capsys):
    assert status_after(signal.SIGINT, living_kernels) == 130  # while the kernel starts
    assert status_after(signal.SIGTERM, lambda: stamps("results")) == 143  # while it trains
    first = stamps("results")
    assert 0 < len(first) < 3
    capsys.readouterr()

    specs = Workspace("tiny").runs_of([SCORE_TABLES[TABLE]])
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(sweep, [specs] * 2, [Workspace("tiny"), Workspace("tiny")])) == [[], []]
    assert 0 < capsys.readouterr().out.count("Epoch 2 of 2") <= 3 - len(first)
    assert len(finished := stamps("results")) == 3 and first.items() <= finished.items()

    # The user's own copy of the notebook has a fourth row, which that notebook trains.
    Path("results/runs/notes.json").write_text("not a record")
    own_copy("bctdnet", lambda text: text.replace("fusions = [", 'fusions = [Row("Mine", "snunet"),'))
    page = reproduce("tiny", TABLE).read_text(encoding="utf-8")
    table = pd.read_csv("results/bctdnet/table08.csv")
    assert list(table) == ["dataset", "row", "class", "metric", "source", "value", "low", "high", "run"]
    assert set(table.query("source == 'measured'").row) == {"Mine", "Addition", "Concatenation", "IAM"}
    assert finished.items() < stamps("results").items() and set(finished) < set(table.run)
    assert "Table 8. Feature fusion" in page and Path("results/runs/notes.json").read_text() == "not a record"


def test_retraining_lists_a_failed_run_and_compares_the_others(monkeypatch):
    record = Workspace("tiny").train(small(1), progress=False)
    earlier = stamps("results")
    # Training happens in a kernel that then ends, so a long sweep cannot grow.
    monkeypatch.setattr("lightning.Trainer.fit", lambda *_, **__: pytest.fail("trained in the caller"))
    monkeypatch.setattr(Workspace, "runs_of", lambda *_: [small(0, learning_rate=1e30), small(1)])
    with pytest.raises(InputError, match=r"(?s)1 failed.*1e\+30.*loss became.*Executed notebook: ") as raised:
        reproduce("tiny", "audit/means", retrain=True)

    assert Path(str(raised.value).rpartition(": ")[2]).is_file() and not living_kernels()
    assert stamps("results") == earlier and list(stamps("results/retrained")) == [record.key]
    assert Path("results/retrained/audit/means.csv").is_file()
    assert pd.read_csv("results/retrained/comparison.csv").difference.abs().max() < 0.5


def test_two_devices_work_through_papermill_inside_a_slurm_job(monkeypatch, capsys):
    slurm = {"SLURM_NTASKS": "4", "SLURM_JOB_ID": "1", "SLURM_JOB_NAME": "job", "SLURM_PROCID": "0"}
    for name, value in slurm.items():
        monkeypatch.setenv(name, value)
    spec = small(0, batch_size=4)
    monkeypatch.setattr(Workspace, "runs_of", lambda *_: [spec])
    monkeypatch.setattr("bctd_nb.experiments.reproduce._draw", lambda *_, **__: [])
    assert main([*COMMAND, "--devices", "2"]) == 0

    (executed,) = Path("work/notebooks").glob("train_run-*.ipynb")
    assert nbformat.read(executed, as_version=4).metadata.papermill.parameters.devices == 2
    shared = Workspace("tiny").record(spec)
    alone = Workspace("tiny", fresh=True).train(spec, progress=False)
    assert (
        shared.crops == alone.crops and shared.history[0]["loss"] != alone.history[0]["loss"]
    )  # half a batch


def test_a_cluster_gives_the_serial_results_even_when_a_worker_is_killed(files):
    specs = [small(0), small(1)]
    for spec in specs:
        Workspace("tiny", out="serial").train(spec, progress=False)
    Path("settings.ini").write_text(
        TINY_SETTINGS.replace("runs_per_kernel = 9", "").replace("[paths]", "[paths]\nwork = spread")
    )

    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
        ThreadPoolExecutor() as pool,
    ):

        def kill_a_busy_worker(started):
            wait_until(started)
            busy = next(address for address, tasks in client.processing().items() if tasks)
            worker = psutil.Process(
                next(one.pid for one in cluster.workers.values() if one.worker_address == busy)
            )
            for member in [worker, *worker.children(recursive=True)]:
                member.kill()

        killing = pool.submit(kill_a_busy_worker, lambda: any(Path("spread").glob("runs/*")))
        assert (
            sweep(specs, Workspace("tiny", out="spread"), Training(scheduler=cluster.scheduler_address)) == []
        )
        killing.result()
        killing = pool.submit(kill_a_busy_worker, lambda: any(Path("dask").glob(".unfinished/*/[0-9]*")))
        slowly = {"window": 64}  # so that there is time to kill a worker
        labels = labels_of(*files[:2], "dask", scheduler=cluster.scheduler_address, **slowly)
        killing.result()

    assert np.array_equal(labels, labels_of(*files[:2], **slowly))
    for serial, spread in zip(
        load_records(Path("serial/runs")), load_records(Path("spread/runs")), strict=True
    ):
        assert (serial.key, serial.test["counts"]) == (spread.key, spread.test["counts"])
        assert [epoch["loss"] for epoch in serial.history] == [epoch["loss"] for epoch in spread.history]


@pytest.mark.parametrize("mine", ["index.html", "bctdnet/table08.csv", "bctdnet/table08.tex"])
def test_a_file_that_is_not_ours_is_refused_before_any_work(mine, monkeypatch, capsys):
    forbid_training(monkeypatch)
    Path("results/bctdnet").mkdir(parents=True)
    Path("results", mine).write_text("mine")
    assert "--overwrite" in refusal(capsys, *COMMAND)
    assert Path("results", mine).read_text() == "mine"


def test_a_notebook_replaces_only_its_own_unedited_outputs():
    options = ["-p", "profile", "tiny", "-p", "only", "audit/means"]
    run_in_process("audit", *options)
    run_in_process("audit", *options)
    table = Path("results/audit/means.csv")
    written = table.read_text()
    table.write_text(written + "my own line\n")
    with pytest.raises(InputError, match="has been edited"):
        run_in_process("audit", *options, "-p", "overwrite", "false")
    assert table.read_text().endswith("my own line\n")
    run_in_process("audit", *options, "-p", "overwrite", "true")
    assert table.read_text() == written


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--devices 0", "devices is 0"),
        ("--devices 3", "cannot be shared by 3 devices"),
        ("--palette green", "'paper' or 'safe'"),
        ("--again 0123456789ab", "Unknown recorded run"),
    ],
)
def test_a_wrong_option_is_one_message_before_any_work(options, cause, monkeypatch, capsys):
    forbid_training(monkeypatch)
    assert cause in refusal(capsys, *COMMAND, *options.split())


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ("[tiny model sam-cd]\nwidth = 8", "Did you mean 'sam_cd'?"),
        ("[tiny model unet]\nwidht = 8", "Did you mean 'width'?"),
        ("[tiny recipe bctdnet]\nwarmup = 500", "warmup"),
        ("[tiny recipes]\nepochs = 1", "Unknown section"),
        ("[other]\nseed = 1", "Did you mean 'seeds'?"),
    ],
)
def test_a_slip_in_the_settings_is_named_with_its_file(section, cause, capsys):
    Path("settings.ini").write_text(TINY_SETTINGS + section)
    message = refusal(capsys, *COMMAND, "--dry-run")
    assert cause in message and str(Path("settings.ini").resolve()) in message


@pytest.mark.parametrize(
    ("typed", "meant"), [("2024.10", "2024.10"), ("Site #2", "Site #2"), ("~/x", "home/x")]
)
def test_paths_in_the_settings_are_text(typed, meant, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    Path("settings.ini").write_text(TINY_SETTINGS.replace("[paths]", f"[paths]\ndata = {typed}"))
    assert f"JINAN-MCD is not in {Path(meant).resolve()}." in reproduce(
        "tiny", "bctdnet/table07", dry_run=True
    )


def test_papermill_parameters_take_natural_yaml(monkeypatch, capsys):
    skip_rendering(monkeypatch)
    typed = [
        "-p",
        "profile",
        "tiny",
        "-p",
        "out",
        "2024",
        "-p",
        "fresh",
        "false",
        "-p",
        "bands",
        "red, green",
    ]
    yaml = "{model: snunet, arguments: {width: 5}, recipe: {epochs: 1, turns: false}, seed: [3, 4]}"
    run_in_process("train_run", *typed, "-y", yaml)
    records = load_records(Path("2024/runs"))
    assert sorted(record.spec["seed"] for record in records) == [3, 4]
    for spec in (RunSpec(**record.spec) for record in records):
        assert (spec.arguments, spec.bands) == ({"width": 5}, ("red", "green"))
        assert (spec.recipe.epochs, spec.recipe.turns) == (1, False)

    # One run has lost its weights. The notebook says so, and `again` trains that one alone.
    lost, kept = records
    shutil.rmtree(f"work/runs/{lost.key}")
    before = stamps("2024")
    capsys.readouterr()
    run_in_process("train_run", *typed, "-y", yaml)
    printed = capsys.readouterr().out
    assert f"Run {lost.key} has a record but no weights" in printed and f"Run {kept.key}" not in printed
    run_in_process("train_run", *typed, "-y", yaml, "-p", "again", "true")
    assert Path(f"work/runs/{lost.key}/model.safetensors").is_file()
    assert [key for key, stamp in stamps("2024").items() if stamp != before[key]] == [lost.key]


def test_a_run_by_hand_is_the_table_s_own_and_a_misspelt_parameter_is_refused(monkeypatch):
    skip_rendering(monkeypatch)
    with pytest.raises(InputError, match="Did you mean 'seed'"):
        run_in_process("train_run", "-p", "profile", "tiny", "-p", "sead", "1")
    assert not Path("results").exists()
    run_in_process("train_run", "-p", "profile", "tiny", "-p", "arguments", "fusion=addition")
    assert Workspace("tiny").table_records(SCORE_TABLES[TABLE])[0]


def test_from_another_directory_the_error_names_the_settings_that_were_read(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    with pytest.raises(InputError, match="Unknown profile 'tiny'") as raised:
        run_in_process("train_run", "-p", "profile", "tiny")
    assert str(ROOT / "settings.ini") in str(raised.value)


def test_an_ablation_notebook_trains_on_binary_data(monkeypatch):
    skip_rendering(monkeypatch)
    binary_tiles("mine")
    options = [
        "-p",
        "profile",
        "tiny",
        "-p",
        "dataset",
        "mine",
        "-p",
        "recipe",
        "epochs=1",
        "-y",
        "seeds: [5]",
    ]
    run_in_process("ablation_aas", *options)
    table = pd.read_csv("results/ablations/aas/scores.csv")
    assert (
        set(table.source) == {"measured"} and set(table["class"]) == {"change"} and table.row.nunique() == 3
    )
    assert {record.spec["seed"] for record in load_records(Path("results/runs"))} == {5}

    # The paper's own table has typed columns, and takes the same binary runs in its dataset's place.
    settings = TINY_SETTINGS.replace("whu-mcd = synthetic", f"whu-mcd = {Path('mine').resolve()}\nseeds = 5")
    Path("settings.ini").write_text(settings.replace("epochs = 2", "epochs = 1"))
    for name in ("table02", "table10", "figure07", "gaps_head"):
        assert "Not drawn" not in all_items()[f"bctdnet/{name}"].draw(Workspace("tiny")).to_html()
    drawn = all_items()["bctdnet/table10"].draw(Workspace("tiny")).data
    assert set(drawn.query("source == 'measured'").run) == set(table.run)

    forbid_training(monkeypatch)
    with pytest.raises(InputError, match="Unknown band"):
        run_in_process("ablation_bands", *options, "-p", "bands", "red, green / red, nir")
    with pytest.raises(InputError, match="mien"):
        run_in_process("ablation_iam", "-p", "profile", "tiny", "-p", "dataset", "mien")


def test_changed_data_never_reuses_a_record():
    spec = replace(small(0), dataset="mine")
    prepare("folders", "mine", source=binary_tiles("one", (1, 1, 1)))
    record = Workspace("tiny").train(spec, progress=False)
    assert Workspace("tiny").record(spec) == record
    prepare("folders", "mine", source=binary_tiles("two", (2, 1, 1)), overwrite=True)
    assert Workspace("tiny").record(spec) is None


def test_only_an_edited_copy_of_a_notebook_is_used():
    packaged = ROOT / "nbs/paper/audit.ipynb"
    old = own_copy("audit", lambda text: text.replace("Exhibit", "AnOldName"))
    assert notebooks.paper_notebook("audit") == old

    # The same copy is passed over once it is known to be a release's, even after papermill has run it in place.
    Path(notebooks.COPIED).write_text(json.dumps({"nbs/paper/audit.ipynb": notebooks.source_hash(old)}))
    notebook = nbformat.read(old, as_version=4)
    injected = nbformat.v4.new_code_cell(
        "# Parameters\nonly = 'audit'", metadata={"tags": ["injected-parameters"]}
    )
    notebook.cells += [injected, nbformat.v4.new_code_cell("")]
    nbformat.write(notebook, old)
    assert notebooks.paper_notebook("audit") == packaged


def test_the_paper_profile_s_dry_run_lists_runs_and_missing_data():
    Path("settings.ini").unlink()
    plan = reproduce("paper", "bctdnet/table11, bctdnet/table13, beyond/best", dry_run=True)
    assert plan.count("needs data") == 5 and not Path("results").exists()
    assert all(f"bctd prepare {kind}" in plan for kind in ("town", "whu-mcd", "ms-hs-bcd"))
    papers = select_items("bctdnet, ms-hs-bcd").values()
    assert len(Workspace("paper").runs_of(tables_of(papers))) == 16 + 19 + 48
