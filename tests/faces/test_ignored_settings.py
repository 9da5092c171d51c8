"""A setting that tightens something is never ignored in silence."""

import pytest

from sandbox_kernel import Sandbox, SandboxError
from tests.support.internet import FETCH
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def fetch(box, url):
    return box.exec(["python", "-c", f"{FETCH}print(fetch({url!r}))"]).stdout.strip()


def notes(**options):
    with Sandbox.create(**options) as box:
        return " ".join(box.status().notes)


@pytest.mark.parametrize("name", ["Default", "defaults"])
def test_a_misspelt_default_profile_is_an_error_until_it_is_known_to_be_separate(world, name):
    world.settings.write_text(text := f"[profiles.{name}]\nallow_net = []\n[profiles.other]\n")
    for command in (["create", "box"], ["doctor"]):
        refused = world.cli(*command, status=1)
        assert "Did you mean [profiles.default]?" in refused.stdout + refused.stderr
    assert f"[profiles.{name}] is not the profile 'default'" in notes(profile="other")
    with Sandbox.create(profile=name) as box:
        assert box.net_status().allowed == []

    world.settings.write_text(text.replace("allow_net", "inherit = true\nallow_net"))
    assert name not in notes()
    world.settings.write_text(text)
    world.cli("kernelspec", "add", "--profile", name)
    assert name not in notes()


def test_a_settings_file_beside_the_notebook_is_told_of_once_and_not_read(world):
    assert world.kernel().ok("pass").stdout == ""
    (world.workspace / "sandbox.toml").write_text('[profiles.default]\nworkspace = "ro"\n')
    kernel = world.kernel()
    said = kernel.ok("open('written', 'w').close()").stdout
    assert f"{world.workspace}/sandbox.toml is not read. Settings belong in {world.settings}," in said
    assert kernel.ok("pass").stdout == ""


def test_misplaced_and_misnamed_files_are_told_of_and_backups_are_not(world):
    (below := world.workspace / "notebooks").mkdir()
    for name in ("sandbox.toml.txt", "sandbox.toml.bak", "sandbox-strict.toml"):
        (world.settings.parent / name).write_text("")
    assert "not read" not in notes(workspace=str(below))
    world.settings.unlink()
    for path in (world.home / "sandbox.toml", world.workspace / "sandbox.toml"):
        path.write_text("")
    said = notes(workspace=str(below))
    assert said.count("is not read") == 3
    assert f"{world.settings}.txt is not read. Settings are TOML, in a file named {world.settings}." in said


def test_a_url_in_a_denial_covers_every_port_unless_it_names_one(internet):
    internet.api("a.test:80", "b.test:80")
    internet.configure(allow_net=["a.test", "b.test"], deny_net=["https://a.test/", "https://b.test:443/"])
    with Sandbox.create() as box:
        assert ("403" in fetch(box, "http://a.test/"), fetch(box, "http://b.test/")) == (True, "hello")
        box.net_deny("https://b.test/")
        assert "403" in fetch(box, "http://b.test/")
        box.net_allow("http://b.test/")
        assert fetch(box, "http://b.test/") == "hello"


def test_a_rule_beyond_the_ceiling_is_refused_at_creation(world):
    world.configure('[ceiling]\nallow_net = ["a.test", "*.b.test"]')
    refused = world.cli("create", "box", "--allow-net", "a.test", "--allow-net", "other.test", status=1)
    assert "other.test cannot be allowed: it is outside the ceiling's allow_net, [a.test, *.b" in refused.stderr
    assert world.sandboxes() == []
    with pytest.raises(SandboxError, match="@github cannot be allowed"):
        Sandbox.create(allow_net=["@github"])
    with Sandbox.create(allow_net=["a.test:443", "x.b.test", "*"]) as box:
        assert box.net_status().allowed == ["a.test:443", "x.b.test", "*"]


def test_a_stricter_key_that_waits_for_a_restart_is_told_of(world):
    kernel = world.kernel()
    with Sandbox.create() as box:
        world.configure(checkpoints=1, processes=2048)
        assert kernel.ok("pass").stdout == ""
        world.configure(workspace="ro", memory="1GiB")
        told = "The settings have changed `workspace`, `memory`, but this sandbox still runs as before."
        assert told in kernel.ok("pass").stdout and kernel.ok("pass").stdout == ""
        assert told in box.exec("true").notices[0] and box.exec("true").notices == []
        assert told in " ".join(box.status().notes)
    kernel.manager.restart_kernel()
    kernel.client.wait_for_ready(60)
    assert "still runs" not in kernel.ok("pass").stdout
    assert kernel.error("open('written', 'w')") == "OSError"


def test_a_folders_grant_is_told_of_when_allow_net_is_empty(world):
    with Sandbox.create(workspace=str(world.workspace)) as box:
        box.net_allow("a.test", scope="folder")
    assert "granted" not in notes(workspace=str(world.workspace))
    world.configure(allow_net=[], deny_net=["github"])
    said = notes(workspace=str(world.workspace))
    assert "this folder has been granted a.test" in said and "The preset is @github" in said


def test_sandbox_only_holds_when_it_is_set_while_jupyter_runs(world):
    server = world.server()

    def kernels():
        return server.request("GET", "api/kernelspecs").json()["kernelspecs"]

    assert "python3" in kernels()
    world.configure("[ceiling]\nsandbox_only = true")
    eventually(lambda: "python3" not in kernels(), 30)
    assert server.request("POST", "api/kernels", {"name": "python3"}).status_code == 403
