"""Drives the chat page in Chromium, which must be on PATH."""

import contextlib
import shutil
from collections.abc import Iterator

from playwright.sync_api import Page, sync_playwright

from benchmarks.processes import Server

_OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextlib.contextmanager
def opened(server: Server, **context: object) -> Iterator[Page]:
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu", *_OFFLINE])
        page = browser.new_page(**context)
        page.set_default_timeout(300_000)
        page.goto(f"http://127.0.0.1:{server.port}")
        page.wait_for_selector("body.ready")
        yield page


def ask(page: Page, text: str) -> float:
    """Send a message, and return the server's own figure of the answer's tokens a second."""
    page.fill("#message", text)
    with page.expect_event("requestfinished", lambda request: request.url.endswith("/completions")):
        page.press("#message", "Enter")
    page.wait_for_selector("#send:enabled")
    return float(page.text_content("#rate .value"))
