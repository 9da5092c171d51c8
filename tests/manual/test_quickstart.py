"""A reader follows docs/quickstart.md in a real browser.

To take that page's pictures again, run this test with `UPDATE_PICTURES=1`, and look at them before you commit them.
"""

import os
import re

import pytest
from playwright.sync_api import expect

from tests.support import daemons
from tests.support.browser import OFFLINE, chromium, open_page, wait_for_kernel
from tests.support.panel import Lab
from tests.support.reader import Reader
from tests.support.rest import Api
from tests.support.snippets import DOCS, snippet
from tests.support.world import World

pytestmark = pytest.mark.slow
UPDATE_PICTURES = bool(os.environ.get("UPDATE_PICTURES"))
KEY = "shop-3f9a1c77e2b04d58"


@pytest.fixture
def lab():
    """JupyterLab in the quickstart's folder, with the default profile. `example.org` is a local server."""
    daemons.need("bwrap")
    with World() as world, Reader(world) as reader, chromium() as page:
        site = reader.internet.api("example.org:443")
        reader.settings("")
        (world.home / ".ssh").mkdir()
        quiet = world.settings.parent / "lab/user-settings/@jupyterlab/apputils-extension"
        quiet.mkdir(parents=True)
        (quiet / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')

        make_folder, start = snippet("quickstart.md", "start").splitlines()
        world.workspace = world.home / reader.shell(f"{make_folder}; pwd").strip()
        assert start == "jupyter lab"
        lab = Lab(page, Api(world, "--expose-app-in-browser", *OFFLINE, app="jupyterlab"), reader.internet)
        lab.reader = reader
        lab.site = site
        page.set_viewport_size({"width": 1100, "height": 620})
        open_page(page, lab.api.server, "lab")
        page.wait_for_function("window.jupyterapp")
        page.evaluate("async () => { await jupyterapp.restored; }")
        yield lab
        assert lab.faults == []


def take_picture(lab, name):
    if UPDATE_PICTURES:
        lab.page.mouse.move(0, 0)
        lab.page.wait_for_timeout(3000)  # for the panel's next reading of the sandbox's usage
        lab.page.screenshot(path=DOCS / f"pictures/quickstart-{name}.png")


def run(lab, code):
    return lab.run(code.strip())


def test_the_quickstart(lab):
    card = lab.page.locator(".jp-LauncherCard[data-category=Notebook]", has_text="Sandboxed Python")
    expect(card).to_be_visible()
    take_picture(lab, "launcher")
    card.click()
    wait_for_kernel(lab.page)
    lab.command("application:toggle-left-area")
    expect(lab.badge).to_contain_text("Sandboxed")
    seen = run(lab, snippet("quickstart.md", "look-around"))
    expect(seen).to_contain_text(re.compile(r"'Untitled.ipynb'.*\nHome: /sandbox/home\nYour SSH keys: False"))
    lab.badge.click()
    expect(lab.section("Allowed hosts")).to_contain_text("@pip")
    take_picture(lab, "notebook")

    fetch = snippet("quickstart.md", "fetch")
    expect(run(lab, fetch)).to_contain_text("Blocked: example.org:443")
    assert lab.site.seen == []
    allow = lab.panel.get_by_role("button", name="Allow example.org until")
    expect(allow).to_be_enabled()
    lab.command("apputils:dismiss-notification")
    take_picture(lab, "blocked")
    allow.click()
    expect(lab.section("Allowed hosts")).to_contain_text("example.org")
    expect(run(lab, fetch)).to_have_text("200")

    lab.reader.shell(snippet("quickstart.md", "env"))
    loaded = run(lab, snippet("quickstart.md", "dotenv"))
    expect(loaded).to_contain_text("SHOP_TOKEN")
    keys = lab.section("Keys")
    keys.get_by_text("Bind…").click()
    lab.enter("Hosts for SHOP_TOKEN", "example.org")
    expect(keys).to_contain_text("Put into requests to example.org")
    expect(run(lab, snippet("quickstart.md", "use-key"))).to_have_text("200")
    assert lab.site.header("authorization") == [None, f"Bearer {KEY}"]
    assert KEY not in lab.page.content()
    take_picture(lab, "key")
