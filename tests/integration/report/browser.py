"""Drives the Chromium that is on PATH."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

PATIENCE = 120_000
expect.set_options(timeout=PATIENCE)


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "Chromium is not on PATH"
    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=path, args=quiet)


def open_report(page, path):
    """Returns the state in which the checks end."""
    page.set_default_timeout(PATIENCE)
    page.goto(path.as_uri())
    return page.locator("#verdict:not([data-state=checking])").get_attribute("data-state")


def give_keys(page, text, state):
    page.fill("#keys", text)
    expect(page.locator("#verdict")).to_have_attribute("data-state", state)
