"""Headless Chromium and Firefox from the system's own packages, driven by Playwright."""

import os
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from tests.support.nodes import PATIENCE_SECONDS
from tests.support.programs import need

BROWSERS = ("chromium", "firefox")

expect.set_options(timeout=PATIENCE_SECONDS * 1000)


def _launch(playwright, name):
    if name == "firefox":  # This channel speaks WebDriver BiDi, so it needs no patched build.
        path = os.environ.get("FIREFOX") or need("firefox-esr", "firefox", package="firefox-esr")
        return playwright.firefox.launch(channel="moz-firefox", executable_path=path)
    names = "chromium", "chromium-browser", "google-chrome"
    path = os.environ.get("CHROMIUM") or need(*names, package="chromium")
    return playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


async def new_profile(browser, **options):
    """A page that shares no storage with any other."""
    page = await (await browser.new_context(**options)).new_page()
    page.set_default_timeout(PATIENCE_SECONDS * 1000)
    return page


@asynccontextmanager
async def browser_page(name="chromium", **options):
    async with async_playwright() as playwright:
        browser = await _launch(playwright, name)
        try:
            yield await new_profile(browser, **options)
        finally:
            await browser.close()
