"""Real sweeps through papermill, on a profile that trains for a few steps."""

import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster
from helpers import BCTD, ROOT, labels_of, wait_until

from bctd_nb import reproduce
from bctd_nb.data.prepare import prepare
from bctd_nb.data.rasters import write_raster
from bctd_nb.data.town import town_pairs
from bctd_nb.errors import InputError
from bctd_nb.experiments.records import load_records
from bctd_nb.experiments.specs import RunSpec
from bctd_nb.experiments.studies.inventory import SCORE_TABLES
from bctd_nb.experiments.studies.items import all_items
from bctd_nb.experiments.sweep import sweep
from bctd_nb.experiments.workspace import Workspace
from bctd_nb.training.recipe import Recipe

SETTINGS = """
[paths]
[tiny]
pretrained = no
runs_per_kernel = 3
whu-mcd = synthetic
[tiny recipe]
crop = 64
epochs = 2
steps = 2
[tiny model bctdnet]
width = 8
"""
TABLE = "bctdnet/table08"
COMMAND = [*BCTD, "reproduce", "--profile", "tiny", "--only", TABLE]


@pytest.fixture(autouse=True)
def tiny_profile(in_empty_folder):
    Path("settings.ini").write_text(SETTINGS)


def small(seed, **arguments):
    return RunSpec(
        "synthetic", "snunet", {"width": 4} | arguments, Recipe(epochs=2, steps=2, crop=64), seed=seed
    )


def stamps():
    return {path: path.stat().st_mtime_ns for path in Path("results/runs").iterdir()}


def kill_a_process_tree(process):
    for member in [process, *process.children(recursive=True)]:
        member.kill()


def test_a_sweep_survives_a_kill_and_a_twin_and_never_trains_twice():
    killed = psutil.Popen(COMMAND, stdout=subprocess.DEVNULL)
    wait_until(lambda: any(Path("results").glob("runs/[!.]*.json")), killed)
    kill_a_process_tree(killed)
    first = stamps()
    assert len(first) < 3

    twins = [subprocess.Popen(COMMAND, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    printed = "".join(twin.communicate()[0] for twin in twins)
    assert [twin.returncode for twin in twins] == [0, 0] and printed.count("Epoch 2 of 2") <= 3 - len(first)
    assert len(finished := stamps()) == 3 and first.items() <= finished.items()

    written = {path: path.read_bytes() for path in Path("results/bctdnet").iterdir()}
    page = reproduce("tiny", TABLE)
    assert stamps() == finished and all(path.read_bytes() == content for path, content in written.items())
    table = pd.read_csv("results/bctdnet/table08.csv")
    assert list(table) == ["dataset", "row", "class", "metric", "source", "value", "low", "high", "run"]
    assert (
        set(table.run.dropna()) == {path.stem for path in finished} and "random TinyViT" in page.read_text()
    )


def test_a_failed_run_is_listed_and_the_others_are_kept(monkeypatch):
    monkeypatch.setattr(
        "bctd_nb.experiments.workspace.Workspace.runs_of", lambda *_: [small(0, depth=3), small(1)]
    )
    with pytest.raises(
        InputError, match=r"(?s)1 failed.*depth=3.*unexpected keyword.*Executed notebook: (.*)"
    ) as raised:
        reproduce("tiny", "audit/means")
    assert Path(str(raised.value).rpartition(": ")[2]).is_file() and Path("results/audit/means.csv").is_file()
    assert [record.spec["seed"] for record in load_records(Path("results/runs"))] == [1]


def test_retraining_compares_and_leaves_no_memory_behind(monkeypatch):
    record = Workspace("tiny").train(small(0), progress=False)
    earlier = stamps()
    # Training happens in a kernel that then ends, so a long sweep cannot grow.
    monkeypatch.setattr("lightning.Trainer.fit", lambda *_, **__: pytest.fail("trained in the caller"))
    monkeypatch.setattr("bctd_nb.experiments.workspace.Workspace.runs_of", lambda *_: [small(0)])
    reproduce("tiny", "audit/means", retrain=True)

    living = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    assert not any("ipykernel_launcher" in child.cmdline() for child in living)
    assert stamps() == earlier and Path(f"results/retrained/runs/{record.key}.json").is_file()
    assert pd.read_csv("results/retrained/comparison.csv").difference.abs().max() < 0.5


def test_changed_data_never_reuses_a_record():
    def build(count):
        for pair in town_pairs(128, (count, 1, 1)):
            for part, layer in {"A": pair.before, "B": pair.after, "label": pair.change}.items():
                write_raster(Path(f"tiles{count}", pair.split, part, f"{pair.name}.png"), layer)
        prepare("folders", "mine", source=Path(f"tiles{count}"))

    spec = RunSpec(**vars(small(0)) | {"dataset": "mine"})
    build(1)
    record = Workspace("tiny").train(spec, progress=False)
    assert Workspace("tiny").record(spec) == record
    build(2)
    assert Workspace("tiny").record(spec) is None


def test_plain_papermill_runs_the_notebook_and_refuses_a_misspelt_parameter():
    command = [
        sys.executable,
        "-m",
        "papermill",
        ROOT / "nbs/paper/train_run.ipynb",
        "run.ipynb",
        "-p",
        "profile",
        "tiny",
    ]
    wrong = subprocess.run([*command, "-p", "sead", "1"], capture_output=True, text=True)
    assert wrong.returncode and "Did you mean 'seed'?" in wrong.stderr and not Path("results").exists()

    subprocess.run([*command, "-p", "arguments", "fusion=addition"], capture_output=True, check=True)
    assert "epochs=2" in Path("run.ipynb").read_text()  # the spec is printed with its result
    table = SCORE_TABLES[TABLE]
    assert Workspace("tiny").records("bctdnet", "whu-mcd", table.rows[0])  # and it is the table's own run


def test_a_cluster_gives_the_serial_results_even_when_a_worker_is_killed(town):
    specs, (before, after, _) = [small(0), small(1)], town.save(Path("town"))
    assert sweep(specs, Workspace("tiny", out="serial")) == []
    Path("settings.ini").write_text(
        SETTINGS.replace("runs_per_kernel = 3", "").replace("[paths]", "[paths]\nwork = spread")
    )

    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):

        def kill_a_busy_worker(started):
            wait_until(started)
            busy = next(address for address, tasks in client.processing().items() if tasks)
            kill_a_process_tree(
                psutil.Process(
                    next(one.pid for one in cluster.workers.values() if one.worker_address == busy)
                )
            )
            kills.append(busy)

        kills = []
        threading.Thread(target=kill_a_busy_worker, args=[lambda: any(Path("spread").glob("runs/*"))]).start()
        assert sweep(specs, Workspace("tiny", out="spread"), scheduler=cluster.scheduler_address) == []
        threading.Thread(
            target=kill_a_busy_worker, args=[lambda: any(Path("dask").glob(".unfinished/*/[0-9]*"))]
        ).start()
        slowly = {"window": 64, "weights": "shipped"}  # so that there is time to kill a worker
        labels = labels_of(before, after, "dask", scheduler=cluster.scheduler_address, **slowly)

    assert len(kills) == 2 and np.array_equal(labels, labels_of(before, after, **slowly))
    for serial, spread in zip(
        load_records(Path("serial/runs")), load_records(Path("spread/runs")), strict=True
    ):
        assert (serial.key, serial.test["counts"]) == (spread.key, spread.test["counts"])
        assert [epoch["loss"] for epoch in serial.history] == [epoch["loss"] for epoch in spread.history]


def test_the_paper_profile_s_dry_run_lists_runs_and_missing_data():
    Path("settings.ini").unlink()
    plan = reproduce("paper", "bctdnet/table07, bctdnet/table08, ms-hs-bcd/table13", dry_run=True)
    assert plan.count("needs data") == 10 and not Path("results").exists()
    assert all(f"bctd prepare {kind}" in plan for kind in ("town", "whu-mcd", "ms-hs-bcd"))
    assert (
        len(Workspace("paper").runs_of(table for item in all_items().values() for table in item.needs))
        == 16 + 19 + 48 + 28
    )


def test_committed_tables_are_what_the_records_give_and_have_no_gaps():
    Path("settings.ini").unlink()
    workspace = Workspace("cpu")
    for name, item in all_items().items():
        if item.needs and "/figure" not in name:
            table = item.draw(workspace)
            assert table.to_markdown() == (ROOT / f"results/{name}.md").read_text(encoding="utf-8"), name
            for panel in table.panels:
                assert "JINAN" in str(panel.columns) or not (panel == "not measured").any(axis=None), name
