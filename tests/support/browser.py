"""Headless Chromium from the system's own packages, driven by Playwright."""

import os
import shutil
import subprocess
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")


def find_chromium():
    """In CI, a root user on Debian gets it installed."""
    found = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    is_ci = bool(os.environ.get("CI"))
    if not found and is_ci and shutil.which("apt-get") and os.geteuid() == 0:
        subprocess.run(["apt-get", "update", "-qq"], check=True)
        install = ["apt-get", "install", "-qq", "--no-install-recommends", "chromium"]
        subprocess.run(install, check=True, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"})
        found = shutil.which("chromium")
    if not found:
        notice = "Chromium is not on the PATH or in $CHROMIUM, so the dashboard cannot be tested"
        (pytest.fail if is_ci else pytest.skip)(notice)
    return found


@asynccontextmanager
async def browser_page(**options):
    path = find_chromium()
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=["--disable-quic"])
        try:
            yield await browser.new_page(**options)
        finally:
            await browser.close()
