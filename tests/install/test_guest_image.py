"""deploy/guest/Dockerfile, built by Docker's own builder, with packages from Debian's mirror."""

import pytest

from tests.support import nested
from tests.support.build_network import build_network
from tests.support.snippets import snippet
from tests.support.web import wheel
from tests.support.world import World

pytestmark = pytest.mark.slow

NAME = "sandbox-guest"


@pytest.fixture(scope="module")
def image(dockerd):
    _, *arguments = nested.words(snippet("admin/containers.md", "guest-build"))
    with build_network(dockerd) as options:
        nested.docker(dockerd, *arguments, *options, "--force-rm", f"--build-arg=BASE={dockerd.kernel_image()}")
    yield dockerd.api.inspect_image(NAME)
    dockerd.api.remove_image(NAME)


def test_it_is_labelled_and_runs_as_a_user_with_a_home(dockerd, image):
    assert image["Config"]["Labels"]["org.opencontainers.image.base.name"] == dockerd.kernel_image()
    assert not [entry for entry in image["Config"]["Env"] if "proxy" in entry.lower()]
    script = "id -u; id -un; touch ~/file && echo ~; touch /usr/file || echo refused"
    said = nested.docker(dockerd, "run", "--rm", "--network=none", NAME, "sh", "-c", script).stdout
    assert said.split() == ["60700", "sandbox", "/home/sandbox", "refused"]


def test_a_kernel_starts_in_it_and_has_the_tools(dockerd, image):
    with World(dockerd) as world:
        world.settings.write_text(snippet("admin/containers.md", "guest-profile"))
        name, data = wheel("added")
        (world.workspace / name).write_bytes(data)
        kernel = world.kernel()
        (container,) = dockerd.containers()
        assert container["ImageID"] == image["Id"]
        kernel.ok(f"%pip install -q --no-index {name}\nimport added")
        kernel.ok("!git init -q made && curl -so made/copy file:///etc/ssl/certs/ca-certificates.crt")
        assert (world.workspace / "made/.git/HEAD").is_file()
        assert "BEGIN CERTIFICATE" in (world.workspace / "made/copy").read_text()
