import shutil

import pytest
from helpers import geotiff
from playwright.sync_api import sync_playwright

from bctd_nb import detect

NAME = '<img src=x onerror="window.broken=1">&amp;.tif'


def test_the_report_works_offline_and_keeps_names_as_text(town):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    result = detect(
        geotiff(NAME, town.pair.before), geotiff("after.tif", town.pair.after), "out", progress=False
    )
    requests, errors = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_context(offline=True).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address := (result.folder / "report.html").absolute().as_uri())

        assert page.inner_text("#earlier") == NAME and page.evaluate("window.broken") is None
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.locator("figure").count() == min(24, len(result.changes)) > 0
        middle = page.locator("#swipe").screenshot()
        page.click("#position", position={"x": 30, "y": 100})
        assert page.locator("#swipe").screenshot() != middle
        page.uncheck("#outlines")
        assert page.is_hidden("#overlay")
    assert [url for url in requests if not url.startswith("data:")] == [address] and errors == []
