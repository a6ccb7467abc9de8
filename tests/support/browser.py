"""Headless Chromium from the system's own packages, driven by Playwright."""

import os
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

from tests.support.programs import need

NAMES = ("chromium", "chromium-browser", "google-chrome")


@asynccontextmanager
async def browser_page(**options):
    path = os.environ.get("CHROMIUM") or need(*NAMES, package="chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=["--disable-quic"])
        try:
            yield await (await browser.new_context(**options)).new_page()
        finally:
            await browser.close()
