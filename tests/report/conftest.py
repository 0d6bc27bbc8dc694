import shutil

import pytest

from convolt import keras_integration
from tests.helpers.prerequisites import skip_outside_ci

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome")


@pytest.fixture(autouse=True)
def enable_convolt(quick_compilation):
    keras_integration.enable()


@pytest.fixture(scope="package")
def browser():
    executable = next(filter(None, map(shutil.which, BROWSERS)), None)
    if executable is None:
        skip_outside_ci("no Chromium is on PATH")
    playwright = pytest.importorskip("playwright.sync_api").sync_playwright().start()
    yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])
    playwright.stop()


@pytest.fixture
def open_page(browser, tmp_path):
    """Open a document from a file. The test fails if it logs an error or makes a request."""
    context, errors = browser.new_context(offline=True), []
    context.set_default_timeout(20_000)

    def open_document(html, width=1200):
        file = tmp_path / f"page-{len(context.pages)}.html"
        file.write_text(html, encoding="utf-8")
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 900})
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error.stack))
        allowed_prefixes = ("data:", file.as_uri())
        page.on("request", lambda r: r.url.startswith(allowed_prefixes) or errors.append(r.url))
        page.goto(file.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield open_document
    context.close()
    assert errors == []
