"""The panel in a real browser, under a base URL."""

import contextlib
import itertools
import os
import re

import nbformat
from playwright.sync_api import expect

from . import daemons
from .browser import OFFLINE, chromium, open_page, run_cell, wait_for_kernel
from .internet import Internet
from .rest import Api
from .world import World

_numbers = itertools.count(1)


class Lab:
    def __init__(self, page, api, internet):
        self.page, self.api, self.internet, self.world = page, api, internet, api.world
        self.panel, self.dialog = page.locator("#sandbox-panel"), page.locator(".jp-Dialog")
        self.badge = page.locator(".sk-Badge:visible")
        self.faults = []
        page.on("pageerror", self._note_fault)

    def _note_fault(self, error):
        # At any restart Lab rejects its own unanswered requests, with the caller of the restart in the stack.
        if "sandbox-kernel-panel" in (error.stack or "") and not error.message.startswith("Canceled future"):
            self.faults.append(error)

    def start(self):
        self.page.set_viewport_size({"width": 1600, "height": 1400})
        open_page(self.page, self.api.server, "lab")
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("async () => { await jupyterapp.restored; }")

    def command(self, name, **arguments):
        self.page.evaluate("([name, args]) => { jupyterapp.commands.execute(name, args); }", [name, arguments])

    def write_notebook(self, kernel="sandboxed-python", cells=(), name="n.ipynb"):
        """Write a notebook in a new folder, and return its path from the server's root."""
        self.folder = self.world.workspace / f"folder{next(_numbers)}"
        self.folder.mkdir()
        metadata = {"kernelspec": {"name": kernel, "display_name": kernel}}
        notebook = nbformat.v4.new_notebook(cells=[*cells, nbformat.v4.new_code_cell()], metadata=metadata)
        nbformat.write(notebook, self.folder / name)
        return f"{self.folder.name}/{name}"

    def open(self, path=None, **profile):
        """Open a notebook, and show its sandbox in the panel."""
        self.internet.configure(**profile)
        self.command("docmanager:open", path=path or self.write_notebook())
        wait_for_kernel(self.page)
        self.badge.press("Enter")
        expect(self.panel).to_be_visible()

    def second_tab(self):
        return self.page.context.browser.new_page()

    def finish(self):
        """Check that no text became markup and that the panel raised nothing, and tidy up for the next test."""
        assert self.page.locator("img[src=x]").count() == 0
        assert self.faults == [], [fault.stack for fault in self.faults]
        if "/lab" in self.page.url:
            self.close_all()

    def close_all(self):
        self.page.keyboard.press("Escape")
        self.command("apputils:dismiss-notification")
        self.page.evaluate(
            """async () => {
                for (const widget of [...jupyterapp.shell.widgets('main')]) widget.dispose();
                await jupyterapp.serviceManager.sessions.shutdownAll();
            }"""
        )

    @property
    def sandbox(self):
        (status,) = (found for found in self.api.ok("GET", "sandboxes") if found["kernel_id"])
        return status

    def run(self, code):
        return run_cell(self.page, code)

    def section(self, title):
        section = self.panel.get_by_role("region", name=title, exact=True)
        if (heading := section.locator(".sk-Section-title")).get_attribute("aria-expanded") == "false":
            heading.click()
        return section

    def press(self, name):
        self.panel.get_by_role("button", name=name, exact=True).click()

    def enter(self, label, text):
        self.panel.get_by_label(label, exact=True).fill(text)
        self.page.keyboard.press("Enter")

    def answer(self, button):
        self.dialog.get_by_role("button", name=button, exact=True).click()

    def toast(self, text):
        return self.page.locator(".Toastify__toast", has_text=text)

    def pick_kernel(self, name):
        self.page.locator(".jp-Toolbar-kernelName:visible").click()
        self.dialog.locator("select").select_option(label=name)
        self.dialog.locator(".jp-mod-accept").click()


@contextlib.contextmanager
def lab():
    """Yield a `Lab`. `a.test` and `b.test` answer but are not allowed. `secure` serves `index.test` and two APIs."""
    daemons.need("bwrap")
    with World(allow_net=[]) as world, Internet(world) as internet, chromium() as page:
        internet.api("a.test:80", "b.test:80")
        secure = internet.api("index.test:443", "api.test:443", "api.openai.com:443")
        os.environ.update(PIP_INDEX_URL="https://index.test/simple", PIP_CONFIG_FILE=os.devnull)
        internet.configure()
        quiet = world.settings.parent / "lab/user-settings/@jupyterlab/apputils-extension"
        quiet.mkdir(parents=True)
        (quiet / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
        found = Lab(page, Api(world, "--expose-app-in-browser", *OFFLINE, app="jupyterlab"), internet)
        found.secure = secure
        found.start()
        yield found
        # Jupyter logs tracebacks of its own when a kernel goes while a page is connecting to it.
        # It also logs one for a start that was refused.
        for entry in re.split(r"^(?=\[[A-Z] )", found.api.server.log.read_text(), flags=re.MULTILINE):
            assert "SandboxError: " in entry or not re.search(r'File ".*/(jupyter_ext|sandbox_kernel)/', entry), entry
