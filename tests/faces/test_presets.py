"""The presets, with real package managers against mirrors that have a private CA and want a password."""

import contextlib
import os
import secrets

import pytest
import trustme

from tests.support import daemons
from tests.support.mirrors import LockedMirror, basic, encoded

pytestmark = pytest.mark.slow

EVERYTHING = (
    "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; "
    "find /sandbox /run/sandbox /etc /tmp . -type f -not -path '/etc/ssl/*' -not -path '*/.venv/*' -exec cat {} +"
)


class Company:
    """A mirror, and a user whose home folder has its CA's certificate."""

    def __init__(self, world, stack):
        self.world = world
        self.password = secrets.token_hex(12)
        self.certificate = world.home / "ca.pem"
        self._authority = trustme.CA()
        self._authority.cert_pem.write_to_path(self.certificate)
        self._stack = stack
        for name in ("PIP_INDEX_URL", "PIP_CERT"):
            os.environ.pop(name, None)
        # The machine's own settings must not lead a test to a real index.
        os.environ["XDG_CONFIG_DIRS"] = str(world.root / "xdg")

    def open(self, host, authorization=None):
        authorization = authorization or basic(f"me:{self.password}")
        self.mirror = self._stack.enter_context(LockedMirror(self._authority, host, authorization))
        return self.mirror

    def write(self, name, text):
        (self.world.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.world.home / name).write_text(text)

    def installs_only_with(self, preset, command, denied=None):
        """The command installs the package `mirrored` and runs it. `denied` is the same, aimed at the mirror."""
        world, mirror = self.world, self.mirror
        routes = f'[network.routes]\n"{mirror.host}:443" = "127.0.0.1:{mirror.port}"' * (mirror.host != "localhost")
        world.configure(routes, allow_net=[])
        world.cli("create", "without", "--workspace", world.workspace)
        refused = world.cli("exec", "without", denied or command, status=None)
        assert (refused.returncode != 0, "mirrored ran" in refused.stdout, mirror.seen) == (True, False, [])
        assert mirror.host in refused.stdout + refused.stderr
        world.cli("destroy", "without")

        world.configure(routes, allow_net=[preset])
        world.cli("create", "with", "--workspace", world.workspace)
        assert "mirrored ran" in world.cli("exec", "--timeout", "60s", "with", command).stdout
        seen = world.cli(
            "exec", "with", f"({EVERYTHING}) 2>&1 | tr -cd '[:graph:]\\n' | grep -aE '{self._probe}'"
        ).stdout
        assert mirror.host in seen
        assert [secret for secret in self._secrets if secret in seen] == []

    @property
    def _secrets(self):
        return self.password, encoded(self.password), encoded(f"me:{self.password}")

    @property
    def _probe(self):
        """The ends of the secrets, since the search's own command line is among what is searched."""
        return "|".join((f"https://{self.mirror.host}", *(secret[-8:] for secret in self._secrets)))


@pytest.fixture
def company(world):
    with contextlib.ExitStack() as stack:
        yield Company(world, stack)


@pytest.mark.parametrize("host", ["mirror.test", "localhost"])
def test_pip_installs_with_a_password_from_its_settings(company, host):
    mirror = company.open(host)
    mirror.publish("mirrored")
    company.write(
        ".config/pip/pip.conf",
        f"[global]\nindex-url = https://me:{company.password}@{mirror.address}/simple\ncert = {company.certificate}\n",
    )
    command = "pip install -v --retries 0 --disable-pip-version-check mirrored {} && mirrored"
    company.installs_only_with("@pip", command.format(""), command.format(f"-i https://{mirror.address}/simple"))


@pytest.mark.parametrize("owner", ["pip", "uv"])
def test_uv_installs_from_its_own_mirror_or_else_from_pips(company, owner):
    daemons.need("uv")
    company.open("mirror.test").publish("mirrored")
    if owner == "pip":
        company.write(".netrc", f"machine mirror.test login me password {company.password}\n")
        os.environ.update(PIP_INDEX_URL="https://mirror.test/simple", PIP_CERT=str(company.certificate))
    else:
        company.write(
            ".config/uv/uv.toml", '[[index]]\nname = "ours"\nurl = "https://mirror.test/simple"\ndefault = true'
        )
        os.environ.update(UV_INDEX_OURS_USERNAME="me", UV_INDEX_OURS_PASSWORD=company.password)
        os.environ["SSL_CERT_FILE"] = str(company.certificate)
    command = "UV_HTTP_RETRIES=0 uv pip install mirrored {} && mirrored"
    company.installs_only_with("@pip", command.format(""), command.format("--default-index https://mirror.test/simple"))


def test_npm_installs_with_a_token_from_its_settings(company):
    daemons.need("npm")
    company.open("mirror.test", f"Bearer {company.password}").publish_for_npm("mirrored")
    os.environ["NPM_TOKEN"] = company.password
    company.write(
        ".npmrc", "registry=https://mirror.test/npm/\n//mirror.test/npm/:_authToken=${NPM_TOKEN}\ncafile=~/ca.pem\n"
    )
    command = "npm install --no-audit --no-update-notifier --fetch-retries 0 mirrored {} && node -r mirrored -e 0"
    company.installs_only_with("@npm", command.format(""), command.format("--registry https://mirror.test/npm/"))


def test_apt_downloads_with_a_password_from_auth_conf(company):
    daemons.need("apt-get")
    company.open("mirror.test").publish_for_apt("mirrored", b"mirrored ran\n")
    company.write("apt.conf", f'Dir "{company.world.home}";\nAcquire::https::CaInfo "{company.certificate}";\n')
    company.write("etc/apt/sources.list", "deb [trusted=yes] https://mirror.test/apt ./\n")
    company.write("etc/apt/auth.conf", f"machine mirror.test login me password {company.password}\n")
    os.environ["APT_CONFIG"] = str(company.world.home / "apt.conf")
    company.installs_only_with(
        "@apt",
        "apt-get update && apt-get download mirrored && cat mirrored_*.deb",
        "/usr/lib/apt/apt-helper -o Acquire::Retries=0 download-file https://mirror.test/apt/mirrored.deb /tmp/m",
    )


def test_a_variable_that_a_settings_file_mentions_is_found_and_the_file_is_hidden_in_a_mount(world):
    (shared := world.home / "shared").mkdir()
    (shared / "npmrc").write_text("registry=https://npm.test/\n//npm.test/:_authToken=${ODD_NAME}\n; marker\n")
    (shared / "plain").write_text("plain\n")
    os.environ.update(NPM_CONFIG_USERCONFIG=str(shared / "npmrc"), ODD_NAME="token")
    (world.home / ".npmrc").symlink_to(shared / "npmrc")
    world.configure(allow_net=["@npm"], workspace="none")
    world.settings.write_text(world.settings.read_text() + f'mounts = [{{ source = "{shared}" }}]\n')
    assert world.guest(f"cat {shared}/* || true") == "plain\n"
