import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

from bctd_nb.cli import main


def test_help_imports_no_torch():
    script = "import sys; sys.modules.update(torch=None, numpy=None); import bctd_nb.cli as c; c.main(['-h'])"
    assert (
        "detect"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    )


def test_the_manual_lists_every_command(capsys):
    main(["--help"])
    listed = re.findall(r"^│ (\w+) ", capsys.readouterr().out, re.MULTILINE)
    manual = (ROOT / "docs/command-line.md").read_text(encoding="utf-8")
    assert "export" in listed and re.findall(r"^\| `bctd (\w+)", manual, re.MULTILINE) == listed


def test_scores_are_written_as_a_table(clean, files):
    assert main(["evaluate", str(clean.folder), str(files[2]), "--out", "scores.csv"]) == 0
    assert Path("scores.csv").read_text().startswith("unit,class,iou,f1")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train nowhere --out model.safetensors", "nowhere is not a folder"),
        ("train synthetic --out model.safetensors --model snunt", "Did you mean 'snunet'?"),
        ("train synthetic --out model.safetensors --recipe epochs=0", "greater than 0"),
        ("train synthetic --out model.safetensors --init --bands nir", "Unknown band"),
        ("evaluate nowhere truth.tif", "nowhere"),
        ("export nowhere.safetensors --out model.onnx", "no such weights file"),
        ("export shipped --out model.onnx --int8 synthetic-band", "not a folder"),
        ("prepare whu-mcd --source .", "WHU-CD has one"),
        ("prepare town --name x --date May a.tif a.shp --date 2020 b.tif b.shp", "start with a year"),
        ("reproduce --only bctdnet/table99", "Unknown item"),
        ("reproduce --data nowhere", "no such data folder"),
    ],
)
def test_a_mistake_is_one_message(command, cause, capsys):
    assert main(command.split()) == 1
    assert cause in (message := capsys.readouterr().err) and "Traceback" not in message
