"""The report, in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright
from support import GT_DIRECTORY, LQ_DIRECTORY, STARTER

import sodasr_plugin

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome on the PATH")
def test_report_wipes_flips_links_and_fits_a_phone():
    adapt_report = sodasr_plugin.adapt(
        STARTER, LQ_DIRECTORY, "run", iters=8, test_pairs=(LQ_DIRECTORY, GT_DIRECTORY)
    ).report
    result = sodasr_plugin.enhance(LQ_DIRECTORY, "out #1", model="starter", iters=8)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page(viewport={"width": 390, "height": 800})
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        for report in (adapt_report, result.report):
            page.goto(report.as_uri())
            figure = page.locator(".comparison").first
            viewport, caption = figure.locator(".viewport"), figure.locator("output")
            assert page.evaluate("document.documentElement.scrollWidth") <= 390
            assert figure.locator("img.result").evaluate("image => image.width === image.naturalWidth")
            screenshots = {}
            for key in "ffb":
                page.keyboard.press(key)
                screenshots[caption.inner_text()] = viewport.screenshot()
            assert list(screenshots) == ["Result.", "Source.", "Bicubic."] and len(set(screenshots.values())) == 3
            viewport.click(position={"x": 100, "y": 50})
            assert caption.inner_text() == "Left: Bicubic. Right: Result."
            figure.locator("select").select_option("2")
            assert figure.locator("img.result").evaluate("image => image.width === 2 * image.naturalWidth")
        links = set(page.locator("a").evaluate_all("links => links.map(link => link.href)"))
    assert links == {path.as_uri() for path in (*result.outputs.values(), result.groups[0].weights)}
    assert not errors and {url.partition(":")[0] for url in requests} <= {"file", "data"}
