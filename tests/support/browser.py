"""Chromium, with no traffic of its own."""

import shutil
from contextlib import asynccontextmanager
from pathlib import Path

from playwright.async_api import async_playwright

from tests.support.engines import require

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@asynccontextmanager
async def chromium():
    program = require(Path(shutil.which("chromium") or "/usr/bin/chromium"))
    async with async_playwright() as playwright:
        async with await playwright.chromium.launch(executable_path=program, args=QUIET) as browser:
            yield browser
