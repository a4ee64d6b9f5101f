"""Headless Chromium. Any script error, or request to another host, fails a test."""

import os

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.viewer import CHROMIUM

expect.set_options(timeout=30_000)
OWN = ("http://127.0.0.1:", "file:", "blob:", "data:")


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM and not os.environ.get("CI"):
        pytest.skip("no Chromium on PATH or in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    """A laptop's window. Tests may open more pages in its context."""
    permissions, faults = ["clipboard-read", "clipboard-write"], []
    context = browser.new_context(viewport={"width": 1280, "height": 800}, permissions=permissions)
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("request", lambda request: request.url.startswith(OWN) or faults.append(request.url))
    opened = context.new_page()
    yield opened
    assert opened.evaluate("window.ran") is None
    context.close()
    assert not faults
