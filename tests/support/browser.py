"""JupyterLab and Notebook in a real browser."""

import contextlib
import re
import shutil

from playwright.sync_api import expect, sync_playwright

from .daemons import Missing

OFFLINE = "--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"
_QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-quic", "--no-proxy-server")

expect.set_options(timeout=60_000)


@contextlib.contextmanager
def chromium(*options, loopback_names=()):
    """Yield a page in a new browser that can reach only this machine's loopback.

    The names that match a pattern in `loopback_names` lead there too. Every other request fails before it is sent.
    """
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        raise Missing("this needs chromium")
    rules = [f"MAP {pattern} 127.0.0.1" for pattern in loopback_names]
    rules += ["MAP * ~NOTFOUND", "EXCLUDE 127.0.0.1", "EXCLUDE localhost", "EXCLUDE *.localhost"]
    arguments = [f"--host-resolver-rules={', '.join(rules)}", *_QUIET, *options]
    with (
        sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=program, args=arguments)) as browser,
    ):
        page = browser.new_page(viewport={"width": 1200, "height": 900})
        page.set_default_timeout(60_000)
        yield page


def open_page(page, server, path):
    page.goto(f"{server.url}{path}?token={server.token}")


def wait_for_kernel(page):
    """Wait until the kernel is idle. The indicator also says so before there is a kernel, so check the name first."""
    expect(page.locator(".jp-Toolbar-kernelName").last).to_contain_text("Python")
    expect(page.locator(".jp-Notebook-ExecutionIndicator").last).to_have_attribute("data-status", "idle")


def run_cell(page, code):
    """Type into the notebook's last cell, run it, and return its output area."""
    wait_for_kernel(page)
    cells = page.locator(".jp-Notebook:visible .jp-CodeCell")
    cell = cells.nth(cells.count() - 1)
    cell.locator(".cm-content").fill(code)
    cell.locator(".cm-content").press("Shift+Enter")
    expect(cell.locator(".jp-InputPrompt")).to_have_text(re.compile(r"\[\d+\]"))
    return cell.locator(".jp-OutputArea").first
