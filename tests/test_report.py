"""The report, driven in a real browser."""

import shutil

import numpy as np
import pytest
from helpers import geotiff
from playwright.sync_api import sync_playwright

from bctd_nb import detect
from bctd_nb.scene import prediction, report

NAME = '<img src=x onerror="window.broken=1">&amp;<script>'


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_report(browser):
    """Opens a result's report offline, and afterwards checks that it fetched nothing and raised nothing."""
    requests, errors = [], []

    def opened(result, **device):
        page = browser.new_context(offline=True, **device).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((result.folder / "report.html").absolute().as_uri())
        return page

    yield opened
    assert len([url for url in requests if not url.startswith("data:")]) == 1 and errors == []


def picture(page):
    page.evaluate("Promise.all([...pictures.values()].map(picture => picture.decode()))")
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page.evaluate("canvas.toDataURL()")


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    page.mouse.up()


def test_the_map_pans_zooms_and_swipes_and_names_stay_text(town, open_report):
    dates = geotiff(f"{NAME}.tif", town.pair.before), geotiff("after.tif", town.pair.after)
    page = open_report(detect(*dates, "out", progress=False))
    assert page.inner_text("#earlier") == NAME and page.evaluate("window.broken") is None
    seen = [picture(page)]
    middle = page.locator("#swipe").bounding_box()["x"] + 16
    for action in (
        lambda: drag(page, (middle, 300), (150, 300)),
        lambda: page.click("#zoom-in"),
        lambda: drag(page, (500, 300), (600, 350)),
        lambda: page.uncheck("#outlines"),
    ):
        action()
        seen.append(picture(page))
    assert len(set(seen)) == 5


def test_the_list_sorts_and_jumps_to_the_true_place(clean, open_report):
    page = open_report(clean)
    page.click("th[data-key=area]")
    assert page.locator("#rows tr").count() == len(clean.changes)
    page.locator("#rows tr").first.click()
    largest = clean.changes.iloc[[0]]
    assert largest.change_id[0] in page.inner_text("#chosen")
    centre = largest.envelope.centroid.to_crs(4326)[0]
    assert list(map(float, page.inner_text("#place").split(","))) == pytest.approx(
        [centre.y, centre.x], abs=2e-5
    )

    picture(page)
    metres_per_pixel = 70 / min(page.locator("#map").bounding_box()[side] for side in ("width", "height"))
    bar = page.locator("#scale div")
    assert bar.bounding_box()["width"] * metres_per_pixel == pytest.approx(
        float(bar.inner_text().split()[0]), rel=0.03
    )


def test_a_large_scene_is_cut_short_says_so_and_works_on_a_phone(files, open_report, monkeypatch):
    monkeypatch.setattr(prediction, "PREVIEW_SIDE", 100)
    monkeypatch.setattr(report, "MOST_OUTLINES", 1)
    monkeypatch.setattr(report, "MOST_TILES", 2)
    result = detect(*files[:2], "out", progress=False)
    page = open_report(result, viewport={"width": 375, "height": 667}, has_touch=True, is_mobile=True)
    assert f"1 of {len(result.changes)}" in page.inner_text("#cut-short") and "sharp only" in page.inner_text(
        "aside"
    )
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    whole = picture(page)
    page.locator("#rows tr").first.tap()
    assert picture(page) != whole and page.evaluate("pictures.size") == 4  # two overviews and two sharp tiles


def test_imagery_that_does_not_compress_stays_within_the_budget(monkeypatch):
    monkeypatch.setattr(prediction, "PREVIEW_SIDE", 200)
    monkeypatch.setattr(report, "IMAGERY_BYTES", 500_000)
    noise = geotiff("noise.tif", np.random.default_rng(0).integers(256, size=(1024, 1024, 3), dtype=np.uint8))
    assert (
        350_000
        < (detect(noise, noise, "out", progress=False).folder / "report.html").stat().st_size
        < 550_000
    )
