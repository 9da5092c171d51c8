"""The first examples that a reader meets, and those of the pages on settings, presets and limits."""

import os

import pytest

from sandbox_kernel import Sandbox, SandboxError
from tests.support.internet import FETCH
from tests.support.snippets import snippet

pytestmark = pytest.mark.slow


def fetch(box, url, headers="{}"):
    return box.exec(["python", "-c", f"{FETCH}\nprint(fetch({url!r}, {headers}))"]).stdout.strip()


def test_the_everyday_magics_and_the_readmes_script(reader, capsys):
    reader.index.publish("humanize")
    kernel = reader.notebook()
    said = [kernel.ok(line) for line in snippet("reference/magics.md", "everyday").splitlines()]
    assert kernel.value("humanize.__file__", "import humanize").startswith("/sandbox/env/")
    assert ("total" in said[1].stdout, "index.test" in said[3].stdout + said[3].table) == (True, True)
    assert [snapshot.name for snapshot in Sandbox.snapshot_list()] == ["ml"]
    reader.python(snippet("../README.md", "sdk"))
    assert capsys.readouterr().out.strip() == "42"


def test_the_quickstarts_settings(reader, monkeypatch):
    api = reader.internet.api("api.example.org:443", "data.example.org:443", "other.example.org:443")
    settings = snippet("quickstart.md", "settings")
    reader.settings(settings)
    with Sandbox.create() as box:  # as it is pasted, with no API_KEY
        assert box.status().secrets == []
    reader.settings(settings.replace("# secrets.", "secrets."))
    monkeypatch.setitem(os.environ, "API_KEY", "the-real-key")
    with Sandbox.create() as box:
        assert [fetch(box, f"https://{name}.example.org")[:6] for name in ("data", "other")] == ["hello", "failed"]
        fetch(box, "https://api.example.org", "{'Authorization': os.environ['API_KEY']}")
        assert (api.header("authorization")[-1], "the-real-key" in box.exec("env").stdout) == ("the-real-key", False)
        assert box.status().limits["memory"].value == 4 << 30


def test_profiles_and_a_ceiling(reader):
    reader.internet.api("a.example.org:443")
    reader.settings(snippet("how-to/settings.md", "example"))
    with Sandbox.create() as box, Sandbox.create(profile="offline", memory="20GiB") as offline:
        assert [fetch(each, "https://a.example.org")[:6] for each in (box, offline)] == ["hello", "failed"]
        assert (offline.exec("echo $TZ").stdout, offline.status().limits["memory"].value) == ("UTC\n", 8 << 30)


def test_presets(reader, monkeypatch):
    reader.internet.api("npm.test:443", "other.test:443")
    reader.settings(snippet("reference/presets.md", "example"))
    monkeypatch.setitem(os.environ, "npm_config_registry", "https://npm.test/")
    with Sandbox.create() as box:
        assert [fetch(box, f"https://{name}.test")[:6] for name in ("npm", "other")] == ["hello", "failed"]


def test_requiring_that_limits_are_enforced(reader):
    with Sandbox.create() as box:
        are_enforced = all(box.status().limits[name].enforced for name in ("memory", "processes"))
    reader.settings(snippet("reference/resource-limits.md", "enforced"))
    if are_enforced:
        Sandbox.create().destroy()
        reader.settings(snippet("reference/resource-limits.md", "enforced", {"processes": "disk"}))
    with pytest.raises(SandboxError, match="to be enforced"):
        Sandbox.create()
