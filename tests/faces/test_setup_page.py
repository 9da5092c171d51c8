"""The commands of docs/how-to/packages-and-git.md, against a local index and a real Git host."""

import os

import pytest

from tests.support.git import TOKEN, GitHost
from tests.support.mirrors import LockedMirror, basic
from tests.support.snippets import snippet, unused


@pytest.mark.slow
def test_the_pages_commands(world, internet):
    host = GitHost(internet)
    url = host.create("app", {"parser.py": "broken"})
    ca = str(world.home / "ca.pem")
    os.environ.update(PIP_INDEX_URL="https://me:pass@mirror.test/simple", PIP_CERT=ca, PIP_CONFIG_FILE=os.devnull)
    with LockedMirror(internet.authority, "mirror.test", basic("me:pass")) as mirror:
        mirror.publish("mirrored")
        internet.routes["mirror.test:443"] = mirror.port
        internet.configure()
        world.cli("create", "demo")
        world.run(
            "sh", "-ec", snippet("how-to/packages-and-git.md", "token", {"git.example.org": host.name}), input=TOKEN
        )
        ours = {"https://git.example.org/team/app.git": url, " pytest": " mirrored"}
        world.run("sh", "-ec", snippet("how-to/packages-and-git.md", "round", ours))
    assert world.cli("exec", "demo", "mirrored").stdout == "mirrored ran\n"
    assert (host.git("app", "show", "fix:parser.py"), unused("how-to/packages-and-git.md")) == ("fixed", [])
