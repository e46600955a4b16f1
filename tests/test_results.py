"""What is committed agrees with the run records. If not, run `python -m bctd_nb.experiments.refresh`."""

import base64
import io
import json
import re
import shutil
import subprocess
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, refusal
from IPython.display import Markdown
from paper_helpers import TINY_SETTINGS, run_in_process, skip_rendering
from PIL import Image
from playwright.sync_api import sync_playwright
from scipy import ndimage

from bctd_nb.cli import main
from bctd_nb.experiments import exhibit
from bctd_nb.experiments.figures.predictions import pick_tiles
from bctd_nb.experiments.figures.style import Plate
from bctd_nb.experiments.quotes import Quotes, fill_quotes, quoting_pages
from bctd_nb.experiments.records import load_records
from bctd_nb.experiments.refresh import RECORD_NOTEBOOKS
from bctd_nb.experiments.studies.band_study import band_row, between_bands
from bctd_nb.experiments.studies.inventory import SCORE_TABLES
from bctd_nb.experiments.studies.items import all_items
from bctd_nb.experiments.verdicts import answer, judge
from bctd_nb.experiments.workspace import Workspace
from bctd_nb.overwriting import is_own_output

RESULTS = ROOT / "results"
STALE = "is stale. Run: python -m bctd_nb.experiments.refresh"
# The others in nbs/paper show the synthetic town, whose images are ours.
REAL_DATA_NOTEBOOKS = [ROOT / f"nbs/paper/{name}.ipynb" for name in RECORD_NOTEBOOKS]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("no-data")):
        return Workspace("cpu")


def stored_outputs(notebook, *kinds):
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    return ["".join(data[kind]) for data in outputs for kind in kinds if kind in data]


def committed_files():
    for name, item in all_items().items():
        yield from (RESULTS / f"{name}{suffix}" for suffix in exhibit.FILE_KINDS[item.kind])


@pytest.mark.parametrize("notebook", REAL_DATA_NOTEBOOKS, ids=lambda path: path.stem)
def test_a_paper_notebook_shows_what_the_records_give(notebook, monkeypatch):
    skip_rendering(monkeypatch)
    texts = []
    for shown in run_in_process(notebook.stem)[1]:
        if isinstance(shown, Plate):
            texts += shown.html_around()
        else:
            texts.append(shown.data if isinstance(shown, Markdown) else shown.to_html())
    assert texts and stored_outputs(notebook, "text/html", "text/markdown") == texts, (
        f"{notebook.name} {STALE}"
    )
    # A code host drops scripts and styles, so a style may only repeat what an attribute says.
    needed = re.sub(r'align="(\w+)" style="text-align:\1"', "", "".join(texts))
    assert not re.search("<script|<style|style=", needed)
    assert notebook.stat().st_size < 1.5e6


def test_the_demo_draws_the_committed_tables_on_a_page_that_fits(monkeypatch, capsys):
    """The demo uses the library's rows and the notebooks use their own, so this also keeps the two alike."""
    skip_rendering(monkeypatch)
    assert main(["demo"]) == 0
    for path in committed_files():
        if path.suffix in (".csv", ".md", ".tex"):
            drawn = Path("demo/papers") / path.relative_to(RESULTS)
            assert drawn.read_text(encoding="utf-8") == path.read_text(encoding="utf-8"), f"{path} {STALE}"
            assert "Not drawn" not in drawn.read_text(encoding="utf-8")
    assert "--overwrite" not in capsys.readouterr().err

    if not (chromium := shutil.which("chromium")):
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(
            viewport={"width": 1280, "height": 800}
        )
        page.goto(Path("demo/papers/index.html").resolve().as_uri())
        assert page.locator("h2").first.inner_text() == "Findings"
        assert page.evaluate("document.documentElement.scrollWidth") <= 1280
        assert page.locator("nav a").all_inner_texts() == page.locator("section .title").all_inner_texts()
        assert page.locator("img").count() == sum(item.kind == "figure" for item in all_items().values())
        links = page.eval_on_selector_all(".files a", "links => links.map(link => link.getAttribute('href'))")
        assert {RESULTS / link for link in links} == set(committed_files())
        lines = page.eval_on_selector_all(
            "td[align=center] small", "all => all.map(one => one.getClientRects().length)"
        )
        assert set(lines) == {1}  # no interval is broken
        assert "NVIDIA H200" in page.get_by_text("runs behind this page").inner_text()


@pytest.mark.parametrize(
    "mine", ["report.html", "town/before.tif", "papers/index.html", "papers/bctdnet/figure04.png"]
)
def test_the_demo_refuses_a_file_that_is_not_its_own_before_any_work(mine, capsys):
    path = Path("demo", mine)
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    assert "--overwrite" in refusal(capsys, "demo")
    assert [one for one in Path("demo").rglob("*") if one.is_file()] == [path] and path.read_text() == "mine"


def test_the_manual_quotes_what_the_records_give(workspace):
    quotes = Quotes(workspace)
    for page in quoting_pages(ROOT):
        text = page.read_text(encoding="utf-8")
        assert fill_quotes(text, quotes) == text, f"{page.name} {STALE}"


def test_a_fresh_clone_can_redraw_without_overwrite():
    assert [path for path in committed_files() if not is_own_output(path)] == []


def test_every_score_table_has_measured_rows():
    for name in SCORE_TABLES:
        scores = pd.read_csv(RESULTS / f"{name}.csv").query("source == 'measured' and metric == 'f1'")
        assert scores.dataset.nunique() == len(SCORE_TABLES[name].datasets), name


def test_the_latex_compiles_with_a_label_for_each_table():
    if not shutil.which("pdflatex"):
        pytest.skip("no pdflatex on PATH")
    tables = [path for path in committed_files() if path.suffix == ".tex"]
    body = "".join(path.read_text(encoding="utf-8") + "\\clearpage\n" for path in tables)
    document = (
        rf"\documentclass{{article}}\usepackage{{booktabs,adjustbox}}\begin{{document}}{body}\end{{document}}"
    )
    Path("all.tex").write_text(document, encoding="utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "-draftmode", "all.tex"], capture_output=True, check=True)
    assert not re.search(r"Float too large|Overfull \\hbox", Path("all.log").read_text(errors="replace"))
    labels = re.findall(r"\\newlabel\{(.*?)\}", Path("all.aux").read_text(errors="replace"))
    assert len(set(labels)) == len(tables) and "tab:bctdnet-table08" in labels


def holds_imagery(png):
    """Whether some patch changes in both directions nearly everywhere, as a photograph does and a drawing does not."""
    grey = np.asarray(Image.open(io.BytesIO(png)).convert("L"), int)
    busy = (grey[4:, 4:] != grey[:-4, 4:]) & (grey[4:, 4:] != grey[4:, :-4])
    return ndimage.uniform_filter(busy.astype(np.float32), 64).max() > 0.7


def pdf_holds_imagery(pdf):
    """Matplotlib stores a picture of at most 256 colours with a palette, and any other in full colour."""
    return b"/ColorSpace /DeviceRGB" in pdf


def test_no_committed_figure_or_notebook_holds_imagery():
    for path in committed_files():
        check = {".png": holds_imagery, ".pdf": pdf_holds_imagery}.get(path.suffix)
        assert not (check and check(path.read_bytes())), path
    for notebook in REAL_DATA_NOTEBOOKS:
        for picture in stored_outputs(notebook, "image/png", "image/jpeg"):
            assert not holds_imagery(base64.b64decode(picture)), notebook
        assert not re.search(
            r'"[^"]*/(home|tmp|work|root|Users)/', "".join(stored_outputs(notebook, "text/plain"))
        )


def test_with_the_data_a_figure_gains_its_imagery_but_not_in_the_committed_folder(monkeypatch):
    Path("settings.ini").write_text(TINY_SETTINGS)
    monkeypatch.setattr(exhibit, "resources", Path)  # so that ./results is the committed folder
    name = "bctdnet/figure07"
    item = all_items()[name]
    item = item.changed(rows=[replace(item.needs[0].rows[0], model="snunet", arguments={})])
    elsewhere = Workspace("tiny", out="elsewhere")
    elsewhere.train(*elsewhere.runs_of(item.needs), progress=False)
    shutil.copytree("elsewhere", "results")
    shutil.rmtree(
        "elsewhere/runs/labels"
    )  # as for a record of the first release, whose labels come from the data

    for folder in ("elsewhere", "results"):
        exhibit.write_item(name, item, Workspace("tiny", out=folder))
    for folder, expected in {"elsewhere": True, "results/imagery": True, "results": False}.items():
        assert holds_imagery(Path(folder, f"{name}.png").read_bytes()) == expected
        assert pdf_holds_imagery(Path(folder, f"{name}.pdf").read_bytes()) == expected


def test_the_hard_and_the_dense_figure_show_different_tiles(workspace):
    record = workspace.table_records(SCORE_TABLES["bctdnet/table10"])[-1][0]
    tiles = workspace.labels("levir-mcd").tiles("test", record.test["names"], record.tile, "type")
    hard, dense = ({name.split()[0] for name in pick_tiles(tiles, rule)} for rule in ("hard", "dense"))
    assert len(hard | dense) == 8


def test_an_interpretation_gets_no_verdict_whatever_it_scores(workspace):
    judgements = judge([SCORE_TABLES["ms-hs-bcd/table12"]], workspace)
    assert len(judgements) == 5 and all(one.gap and one.verdict == "not tested" for one in judgements)


def test_a_mean_over_some_of_the_networks_says_how_many(workspace):
    rows = [band_row(model, bands) for model in ("siam_conc", "siam_diff") for bands in ("gf1-3", "multi-4")]
    table = replace(SCORE_TABLES["ms-hs-bcd/table12"], rows=rows, claims=between_bands(("multi-4", "gf1-3")))
    untrained = [band_row("unet", bands) for bands in ("gf1-3", "multi-4")]
    (whole,), (part,) = (judge([replace(table, rows=own)], workspace) for own in (rows, rows + untrained))
    assert part.gap.value == whole.gap.value and part.text == f"{whole.text} (2 of the 3 networks)"
    assert "2 of the 3 networks" in answer([part]) and "networks" not in answer([whole])


def test_a_full_budget_borrows_no_seed_noise_from_short_runs():
    """The same counts are given to the `paper` profile's specs. The committed short runs are still in sight."""
    table = replace(SCORE_TABLES["bctdnet/table06"], datasets=("levir-mcd",))
    paper = Workspace("paper")
    for spec, (record, *_) in zip(paper.runs_of([table]), Workspace("cpu").table_records(table), strict=True):
        key = spec.key(record.dataset["fingerprint"])
        replace(record, key=key, identity=spec.identity, spec=spec.to_json()).save(paper.out / "runs")
    paper.refresh()
    assert len(load_records(paper.out / "runs")) == 3
    assert all(np.isnan(one.gap.noise) and not one.final for one in judge([table], paper))
    assert all(one.gap.noise > 0 for one in judge([table], Workspace("cpu")))
