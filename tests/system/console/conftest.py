import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from handfast.gateway.app import has_console

expect.set_options(timeout=20_000)


@pytest.fixture
async def page():
    """A tab that fails its test if it throws, breaks the content policy, opens an alert, or leaves loopback."""
    assert has_console(), "Build the console first: make console"
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "Install Chromium, or name it in CHROMIUM."
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=["--disable-quic"])
        page, faults = await browser.new_page(viewport={"width": 1280, "height": 900}), []
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
        yield page
        await browser.close()
    assert faults == []
