"""A setting that tightens something is never ignored in silence."""

import pytest

from sandbox_kernel import Sandbox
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


def test_a_url_in_a_denial_covers_every_port_unless_it_names_one(internet):
    internet.api("a.test:80", "b.test:80")
    internet.configure(allow_net=["a.test", "b.test"], deny_net=["https://a.test/", "https://b.test:443/"])
    with Sandbox.create() as box:
        assert ("403" in fetch(box, "http://a.test/"), fetch(box, "http://b.test/")) == (True, "hello")
        box.net_deny("https://b.test/")
        assert "403" in fetch(box, "http://b.test/")
        box.net_allow("http://b.test/")
        assert fetch(box, "http://b.test/") == "hello"


def test_sandbox_only_holds_when_it_is_set_while_jupyter_runs(world):
    server = world.server()

    def kernels():
        return server.request("GET", "api/kernelspecs").json()["kernelspecs"]

    assert "python3" in kernels()
    world.configure("[ceiling]\nsandbox_only = true")
    eventually(lambda: "python3" not in kernels(), 30)
    assert server.request("POST", "api/kernels", {"name": "python3"}).status_code == 403
