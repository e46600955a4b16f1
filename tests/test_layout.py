"""The project keeps the shape that docs/contributing.md describes."""

import ast
import json
import re
from importlib.util import resolve_name
from pathlib import Path

from helpers import ROOT
from links import broken_links

from bctd_nb.cli import main

LAYERS = ["data", "models", "training", "inference", "scene", "experiments", "commands", "cli"]
NOTEBOOKS = [path for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts]


def imports():
    """Each module of the package with a module of the package that it imports, as parts of their names."""
    for path in (ROOT / "bctd_nb").rglob("[!_]*.py"):
        module = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_bytes())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), ".".join(module[:-1]))
                names = [f"{base}.{alias.name}" for alias in node.names]
            for name in names:
                if name.startswith("bctd_nb."):
                    yield module[1:], tuple(name.split(".")[1:])


def height(module):
    """Files such as errors.py lie below every layer."""
    return LAYERS.index(module[0]) if module[0] in LAYERS else -1


def test_a_layer_uses_only_those_below_it():
    edges = list(imports())
    assert len(edges) > 500
    assert [(user, used) for user, used in edges if height(used) > height(user)] == []


def test_tables_and_figures_do_not_know_the_studies():
    users = {user[1] for user, used in imports() if used[:2] == ("experiments", "studies")}
    assert "studies" in users and users.isdisjoint({"tables", "figures"})


def test_notebooks_have_short_cells_and_show_their_output():
    silent = []
    for path in NOTEBOOKS:
        cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
        assert max(len(cell["source"]) for cell in cells) <= 60, path
        if not any(cell["outputs"] for cell in cells):
            silent.append(path)
    assert [path for path in silent if "api" not in path.relative_to(ROOT).parts] == []
    assert len(silent) <= len(NOTEBOOKS) / 10


def test_no_notebook_shows_a_path_of_the_machine_that_ran_it():
    absolute = re.compile(r"[\s\"'(]/(tmp|home|root|work|Users)/")
    assert [path for path in NOTEBOOKS if absolute.search(path.read_text(encoding="utf-8"))] == []


def test_every_link_of_the_manual_opens():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "data/README.md"]
    assert [link for page in pages for link in broken_links(page)] == []


def test_every_link_of_a_workspace_s_notebooks_opens():
    assert main(["init", "workspace"]) == 0
    notebooks = list(Path("workspace").rglob("*.ipynb"))
    assert len(notebooks) == len(NOTEBOOKS)
    assert [link for notebook in notebooks for link in broken_links(notebook)] == []
