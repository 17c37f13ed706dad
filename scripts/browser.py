"""Chromium, pointed at the built site on a local port."""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Page, sync_playwright

SITE = Path(__file__).parents[1] / "_build/html"
NAMES = ("chromium", "chromium-browser", "google-chrome", "chrome")


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # a page asks for dozens of files at once


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    """Serve ``folder`` to this machine alone, and give its address."""
    handler = partial(_QuietHandler, directory=folder)
    with _Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


@contextmanager
def chromium() -> Iterator[Browser]:
    """The browser that the variable CHROMIUM names, or else one on the PATH."""
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    if path is None:
        raise SystemExit("Install Chromium or Chrome, or set CHROMIUM to the program's path.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def visit(page: Page, address: str) -> None:
    """Load a page, and wait until its mathematics is set."""
    page.goto(address)
    page.evaluate("async () => { await window.MathJax?.startup?.promise }")
    page.evaluate("async () => { await document.fonts.ready }")
