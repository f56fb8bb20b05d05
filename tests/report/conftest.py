"""A real browser with the network off."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    names = "chromium", "chromium-browser", "google-chrome"
    path = os.environ.get("UNBRAID_BROWSER") or next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("there is no Chromium on PATH, and UNBRAID_BROWSER names none")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens some HTML, and fails afterwards if it logged, threw, alerted or fetched anything."""

    @contextmanager
    def open_page(html, **options):
        path, problems = tmp_path / "page.html", []
        path.write_text(html, encoding="utf-8")
        with browser.new_context(offline=True, **{"viewport": {"width": 1280, "height": 800}} | options) as context:
            page = context.new_page()
            page.on("console", lambda message: problems.append(message.text))
            page.on("pageerror", lambda error: problems.append(error))
            page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
            page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
            page.goto(path.as_uri())
            yield page
        assert not problems

    return open_page
