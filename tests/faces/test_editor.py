"""`jupyter sandbox code`, with conda-forge's code-server in a real browser."""

import json
import os
import re

import pytest
from playwright.sync_api import expect

from sandbox_kernel import Sandbox
from tests.support import browser, daemons
from tests.support.snippets import snippet
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
QUIET = {"security.workspace.trust.enabled": False, "workbench.startupEditor": "none", "chat.disableAIFeatures": True}


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.mark.exhaustive
def test_it_is_installed_on_request_and_edits_and_runs_in_the_sandbox(world):
    daemons.need("micromamba")
    (world.home / ".condarc").write_text("channels: [conda-forge]")
    (note := world.workspace / "note.txt").write_text("first")
    os.environ["BROWSER"] = str(script(world.root / "browser", f'echo "$1" > {world.root}/opened'))
    box = Sandbox.create("box", workspace=world.workspace, allow_net=["@conda"])
    box.write("~/.local/share/code-server/User/settings.json", json.dumps(QUIET))
    assert "Add --install" in world.cli("code", "box", status=1).stderr

    start, stop = snippet("how-to/ssh.md", "code", {"demo": "box"}).splitlines()
    url = world.run("sh", "-c", start).stdout.strip()
    assert re.fullmatch(r"http://[\w-]+\.localhost:\d+/", url)
    opened = (world.root / "opened").read_text().strip()
    (world.root / "opened").unlink()
    assert world.cli("code", "box", "--no-browser").stdout.strip() == url
    assert url not in opened and not (world.root / "opened").exists()
    assert [job.name for job in box.ps()] == ["code-server"]

    with browser.chromium() as page:
        page.goto(opened)
        page.get_by_role("treeitem", name="note.txt").dblclick()
        page.locator(".editor-instance .view-line", has_text="first").click()
        page.keyboard.press("End")
        page.keyboard.type(", edited")
        page.keyboard.press("Control+s")
        eventually(lambda: note.read_text() == "first, edited", 30)
        page.keyboard.press("Control+Shift+`")
        expect(page.locator(".terminal-wrapper.active .xterm")).to_be_visible()
        page.locator(".terminal-wrapper.active .xterm").click()
        page.keyboard.type("echo $HOME > where\n")
        where = world.workspace / "where"
        eventually(lambda: where.exists() and where.read_text() == "/sandbox/home\n", 30)
    world.run("sh", "-c", stop)
    eventually(lambda: box.ports().listening == [])


def test_one_in_a_mount_is_found_and_its_failure_is_told(world):
    script(world.home / "tools/bin/code-server", r"printf 'no \033[2Jluck'; exit 3")
    world.configure(f'mounts = [{{ source = "{world.home}/tools" }}]')
    Sandbox.create("box")
    said = world.cli("code", "box", status=1).stderr
    assert "ended with status 3" in said and "luck" in said and "\x1b" not in said
