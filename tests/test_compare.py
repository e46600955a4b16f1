"""`bctd compare` on a folder of binary tiles. One sweep through papermill serves most of these tests."""

import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from helpers import refusal
from lightning import Callback
from lightning.pytorch.loggers import CSVLogger
from paper_helpers import TINY_SETTINGS, binary_tiles, forbid_training, run_in_process, skip_rendering, stamps

from bctd_nb import compare, open_dataset, register_model
from bctd_nb.cli import main
from bctd_nb.errors import InputError
from bctd_nb.experiments.records import load_records
from bctd_nb.experiments.rows import Row
from bctd_nb.experiments.studies.bctdnet import FULL, comparison
from bctd_nb.experiments.workspace import Workspace
from bctd_nb.models.bctdnet.network import BCTDNet
from bctd_nb.models.registry import snapshot_registrations

OPTIONS = ["--profile", "tiny", "--models", "snunet,Siam_diff", "--seeds", "2", "--out", "out"]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """A folder in which the command has run once."""
    folder = tmp_path_factory.mktemp("swept")
    with chdir(folder):
        Path("settings.ini").write_text(TINY_SETTINGS)
        binary_tiles("tiles", side=320)
        assert main(["compare", "tiles", *OPTIONS, "--tensorboard", "events"]) == 0
    return folder


@pytest.fixture
def tiles(swept, monkeypatch):
    """The dataset, for a test that works in a copy of that folder."""
    shutil.copytree(swept, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("tiles"))
    skip_rendering(monkeypatch)
    return str(swept / "tiles")


def test_one_command_writes_a_clean_table_and_its_figures(swept):
    scores = pd.read_csv(swept / "out/scores.csv", keep_default_na=False)
    assert list(scores) == ["dataset", "row", "class", "metric", "source", "value", "low", "high", "run"]
    assert set(scores.source) == {"measured"} and set(scores.query("metric == 'f1'").run) == set(
        stamps(swept / "out")
    )
    values = scores.groupby(["metric", "row"]).value.mean()
    assert values["f1_gap"].to_dict() == {
        "Siam-diff": pytest.approx(values["f1", "Siam-diff"] - values["f1", "SNUNet-CD"], abs=0.02)
    }
    assert all((values[cost] > 0).sum() == 2 for cost in ("params_m", "macs_g", "ms_per_pair"))

    table = (swept / "out/scores.md").read_text(encoding="utf-8")
    assert "Published" not in table and "8 test tiles of 256 px" in table and "2 seeds" in table
    assert r"loss=every\_output" in table and r"loss=nested\_unet" in table  # the rows differ in this
    page = (swept / "out/index.html").read_text(encoding="utf-8")
    assert page.count("<img") == 5 and 'href="scores.tex"' in page and "Not drawn" not in page
    assert len(list(swept.glob("events/*/events.out.*"))) == 4


def test_asking_again_trains_nothing_and_changes_no_score(tiles, monkeypatch, capsys):
    forbid_training(monkeypatch)
    written = Path("out/scores.csv").read_bytes()
    assert main(["compare", tiles, *OPTIONS]) == 0
    assert (
        "4 recorded, 0 to train" in capsys.readouterr().out and Path("out/scores.csv").read_bytes() == written
    )

    parameters = (
        f"{{profile: tiny, dataset: {tiles}, models: [snunet, {{label: Mine, model: siam_diff}}], out: out}}"
    )
    variables, _ = run_in_process("compare", "-y", parameters, "-p", "reference", "mine")
    assert list(variables["result"].scores.query("metric == 'f1_gap'").row) == ["SNUNet-CD"]

    Path("out/scores.md").write_text("my notes")
    assert "--overwrite" in refusal(capsys, "compare", tiles, *OPTIONS, "--recipe", "epochs=1")


class Counter(Callback):
    fits = 0

    def on_fit_start(self, trainer, module):
        self.fits += 1


def test_another_test_tile_scores_the_same_weights_and_is_stated(tiles):
    counter = Counter()
    options = {"profile": "tiny", "callbacks": [counter], "progress": False}
    usual = compare(tiles, "snunet", "out", tile=256, **options)
    small = compare(tiles, "snunet", "out", tile=64, **options)
    assert counter.fits == 0 and len(stamps("out")) == 5
    assert "50 test tiles of 64 px" in small.drawn["scores"].to_markdown()
    assert list(usual.weights.values()) == list(small.weights.values())
    first, second = (
        record for record in load_records(Path("out/runs")) if record.key in usual.weights | small.weights
    )
    assert first.counts[..., ::2].sum() == second.counts[..., ::2].sum()  # the same true pixels


def test_a_run_without_weights_is_named_and_trained_again_alone(tiles):
    lost = next(iter(before := stamps("out")))
    shutil.rmtree(f"work/runs/{lost}")
    counter, logger = Counter(), CSVLogger("logs")
    options = {"profile": "tiny", "seeds": 2, "callbacks": [counter], "loggers": [logger], "progress": False}
    assert f"--again {lost}\n" in str(compare(tiles, "snunet, siam_diff", "out", **options))
    assert counter.fits == 0

    assert "--again" not in str(compare(tiles, "snunet, siam_diff", "out", again=lost, **options))
    assert counter.fits == 1 and [key for key, stamp in stamps("out").items() if stamp != before[key]] == [
        lost
    ]
    assert "val_f1" in Path(logger.log_dir, "metrics.csv").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--models snunt", "Did you mean 'snunet'?"),
        ("--models snunet,snunet", "both called SNUNet-CD"),
        ("--models snunet --bands red,nir", "Unknown band"),
        ("--ablation bands --bands gf1-3/multi-4", "'B8'"),
        ("--models snunet --reference unet", "Unknown reference"),
        ("--models snunet --recipe warmup=500", "warmup"),
        ("--models snunet --recipe loss=dise", "Unknown loss"),
        ("--models snunet --arguments widht=8", "Did you mean 'width'?"),
        ("--models snunet,unet --arguments backbone=resnet19", "resnet19"),
        ("--ablation fusion --arguments fusion=addition", "already differ"),
        ("--models snunet --seeds 0", "seeds"),
        ("--models snunet --tile 3", "tile"),
        ("--models snunet --devices 0", "devices"),
        ("--seeds 2", "Say what to compare"),
    ],
)
def test_the_dry_run_refuses_a_wrong_name_or_value(options, cause, swept, monkeypatch, capsys):
    monkeypatch.chdir(swept)
    assert cause in refusal(capsys, "compare", "tiles", "--profile", "tiny", "--dry-run", *options.split())


@pytest.mark.parametrize(
    ("ablation", "runs"),
    [
        ("encoder", ["encoder=cnn", "encoder=sam"]),
        ("fusion", ["fusion=addition", "fusion=concatenation"]),
        ("head", ["head=plain", "head=branches"]),
        ("bands", ["[green blue]", "[red blue]", "[red green]"]),
    ],
)
def test_each_ablation_plans_its_variants_and_the_whole(ablation, runs, swept, monkeypatch):
    monkeypatch.chdir(swept)
    plan = compare(
        "tiles", "snunet" if ablation == "bands" else (), ablation=ablation, profile="tiny", dry_run=True
    )
    assert plan.count("to train") == len(runs) + 1 and all(run in plan for run in runs)


def test_an_opened_dataset_keeps_its_bands_and_must_be_whole(tiles):
    dataset = open_dataset(tiles)
    assert "[red blue]" in compare(dataset.select(["red", "blue"]), "snunet", profile="tiny", dry_run=True)
    with pytest.raises(InputError, match="whole dataset"):
        compare(dataset.split("train"), "snunet", profile="tiny", dry_run=True)


def test_loggers_cannot_go_to_a_cluster(tiles):
    with pytest.raises(InputError, match="cannot follow"):
        compare(tiles, "snunet", profile="tiny", loggers=[CSVLogger("logs")], scheduler="tcp://127.0.0.1:1")


def test_a_variant_has_its_parent_s_loss_and_profile_settings(request):
    request.addfinalizer(snapshot_registrations().restore)

    class Variant(BCTDNet):
        pass

    class Wider(Variant):
        def __init__(self, in_channels, task, pretrained, width=96, **arguments):
            super().__init__(in_channels, task, pretrained, width=width, **arguments)

    register_model("variant", Variant)
    register_model("wider", Wider)
    workspace = Workspace("cpu")
    reference, variant, wider = (
        workspace.specs("bctdnet", "whu-mcd", row)[0]
        for row in (FULL, comparison("variant"), comparison("wider"))
    )
    assert variant == replace(reference, model="variant")
    assert wider.recipe == reference.recipe and wider.arguments == {"sam": "sam_vit_b", "sam_blocks": 4}


def test_a_hundred_runs_are_planned_and_drawn(swept, monkeypatch):
    """The runs are copies of one record under other specs, which is all that drawing needs."""
    forbid_training(monkeypatch)
    Path("settings.ini").write_text(TINY_SETTINGS)
    dataset = str(swept / "tiles")
    rows = [Row(f"Width {width}", "snunet", {"width": width}) for width in range(4, 14)]
    workspace = Workspace("tiny", out="out", seeds=range(10))
    record = load_records(swept / "out/runs")[0]
    for spec in (spec for row in rows for spec in workspace.specs("bctdnet", dataset, row)):
        key = spec.key(record.dataset["fingerprint"])
        replace(record, key=key, identity=spec.identity, spec=spec.to_json()).save(Path("out/runs"))

    assert compare(dataset, rows, "out", seeds=10, profile="tiny", dry_run=True).count("recorded") == 100
    result = compare(dataset, rows, "out", seeds=10, profile="tiny")
    assert result.scores.query("metric == 'f1'").run.nunique() == 100
