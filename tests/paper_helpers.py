"""What the tests of `reproduce`, `compare` and the paper notebooks share."""

import ast
import io
from pathlib import Path

import nbformat
import psutil
import pytest
from helpers import ROOT
from papermill.cli import papermill
from PIL import Image

from bctd_nb.data.rasters import write_raster
from bctd_nb.data.town import town_pairs

TINY_SETTINGS = """
[paths]
[tiny]
pretrained = no
runs_per_kernel = 9
whu-mcd = synthetic
[tiny recipe]
crop = 64
batch_size = 2
epochs = 2
steps = 1
[tiny model bctdnet]
width = 8
[tiny model snunet]
width = 4
[tiny model siam_diff]
width = 4
"""


def skip_rendering(monkeypatch):
    """Figures are still built, with their captions, but turning them into pixels takes most of the time."""
    blank = io.BytesIO()
    Image.new("RGB", (1, 1)).save(blank, "png")
    monkeypatch.setattr("bctd_nb.experiments.figures.style._render", lambda *_, **__: blank.getvalue())


def forbid_training(monkeypatch):
    """Fail if anything is trained in this process, or if a sweep starts a kernel."""
    for place in ("lightning.Trainer.fit", "bctd_nb.experiments.sweep.execute"):
        monkeypatch.setattr(place, lambda *_, **__: pytest.fail("something was trained"))


def binary_tiles(folder, counts=(3, 1, 2), side=128):
    """A folder in LEVIR-CD's layout, with masks of 0 and 255."""
    for pair in town_pairs(side, counts):
        mask = (pair.change > 0).astype("uint8") * 255
        for part, layer in {"A": pair.before, "B": pair.after, "label": mask}.items():
            write_raster(Path(folder, pair.split, part, f"{pair.name}.png"), layer)
    return Path(folder)


def run_in_process(name, *options):
    """Run a paper notebook with papermill's own command-line options, but without the cost of a kernel.

    Returns its variables, and each object that it showed.
    """
    source = ROOT / f"nbs/paper/{name}.ipynb"
    papermill([str(source), "prepared.ipynb", "--prepare-only", *map(str, options)], standalone_mode=False)
    variables, shown = {"In": [], "__name__": "__main__"}, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bctd_nb.experiments.exhibit.display", shown.append)
        for cell in nbformat.read("prepared.ipynb", as_version=4).cells:
            if cell.cell_type == "code":
                variables["In"].append(cell.source)
                tree = ast.parse(cell.source)
                last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
                exec(compile(tree, name, "exec"), variables)
                if last and (value := eval(ast.unparse(last), variables)) is not None:
                    shown.append(value)
    return variables, shown


def living_kernels():
    kernels = []
    for child in psutil.Process().children(recursive=True):
        try:
            if "ipykernel_launcher" in child.cmdline():
                kernels.append(child)
        except psutil.Error:  # it has ended
            continue
    return kernels


def stamps(folder):
    """When each record in a folder of results was written."""
    return {path.stem: path.stat().st_mtime_ns for path in Path(folder).glob("runs/[!.]*.json")}
