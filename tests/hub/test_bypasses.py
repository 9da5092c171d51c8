"""Each way around the policy is listed when it alone is open. test_hub.py shows on real servers that they are real."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import msgspec
import pytest

from sandbox_kernel import client, doctor
from sandbox_kernel.doctor import ProcessFacts, ServerFacts, checks
from sandbox_kernel.hostfs import settings_files
from tests.support import daemons

UID = 4243
CEILING = '[ceiling]\nsandbox_only = true\nallow_net = ["@pip"]\n'
REMOTE = '[ceiling]\nsandbox_only = true\n[profiles.default]\nengine = "remote"\n[remote]\nurl = "https://a.test"\n'
SECRET = '[profiles.gpt.secrets.KEY]\nfrom_env = "KEY"\nhosts = ["a.test"]\n'


class Machine:
    """Hardened. Root owns all of it but the user's home."""

    def __init__(self, root):
        self.root, self.home, self.settings = root, root / "home", root / "etc/sandbox.toml"
        for folder in ("home/work", "home/.jupyter", "etc", "env/bin", "env/lib/package"):
            (root / folder).mkdir(parents=True)
        self.settings.write_text(CEILING)
        self.give("home", "home/work", "home/.jupyter")
        self.server = ServerFacts(
            has_terminals=False,
            is_sandbox_only=True,
            extensions=["jupyter_ext", "jupyterhub.singleuser.extension", "jupyterlab", "notebook_shim"],
            installs_extensions=False,
            host_exporters=[],
            root=f"{root}/home/work",
            allows_hidden=False,
            config_folders=[f"{root}/etc"],
        )
        self.env = {
            "JUPYTERHUB_SERVICE_PREFIX": "/user/ada/",
            "JUPYTERHUB_HOST": "https://hub.test",
            "JUPYTERHUB_OAUTH_CALLBACK_URL": "https://ada.hub.test/user/ada/oauth_callback",
            "PATH": f"{root}/env/bin",
        }
        self.facts = ProcessFacts(
            home=str(self.home),
            settings=[str(self.settings)],
            private=[f"{root}/home/.local/share/jupyter"],
            prefixes=[f"{root}/env"],
            import_path=[f"{root}/env/python.zip", f"{root}/env/lib"],
            user_site=None,
            variables=self.env,
            base_url="/user/ada/",
            server=self.server,
        )

    def give(self, *paths):
        for path in paths:
            os.chown(self.root / path, UID, UID)

    def file(self, path, text="", mode=0o644):
        (file := self.root / path).parent.mkdir(exist_ok=True)
        file.write_text(text)
        file.chmod(mode)
        return str(file)

    def socket(self, name, mode, owner=0):
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path := f"{self.root}/{name}")
        os.chown(path, owner, 0)
        os.chmod(path, mode)
        return f"unix://{path}"

    def own_settings(self, text):
        self.facts.settings.append(self.file("home/.jupyter/sandbox.toml", text))

    def set(self, **fields):
        for name, value in fields.items():
            setattr(self.server if name in ServerFacts.__struct_fields__ else self.facts, name, value)

    def judge(self):
        doctor.bypasses_of(self.facts)  # so that all is imported while it can still be read
        return as_user(lambda: doctor.bypasses_of(self.facts))


def as_user(work):
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.setgroups([])
            os.setgid(UID)
            os.setuid(UID)
            os.write(writing, msgspec.json.encode(work()))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as output:
        said = output.read()
    os.waitpid(child, 0)
    return json.loads(said)


@pytest.fixture
def machine(monkeypatch):
    daemons.need(root=True)
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        found = Machine(Path(name).resolve())
        for module in (checks, settings_files):
            monkeypatch.setattr(module, "system_files", lambda: [str(found.settings)])
        monkeypatch.setattr(checks, "ENGINE_SOCKETS", [f"{found.root}/usual.sock"])
        monkeypatch.setattr(checks, "SERVICE_ACCOUNT", f"{found.root}/account/token")
        yield found


def callback(url):
    return lambda m: m.env.update(JUPYTERHUB_OAUTH_CALLBACK_URL=url)


def settings(text):
    return lambda m: m.settings.write_text(text)


OPEN = [
    ("terminals", lambda m: m.set(has_terminals=True)),
    ("kernels", lambda m: m.set(is_sandbox_only=False)),
    ("kernels", settings('[ceiling]\nallow_net = ["@pip"]')),
    ("extension", lambda m: m.set(server=None)),
    ("no-server", lambda m: m.set(server=None, base_url=None)),
    ("user-config", lambda m: m.server.config_folders.append(f"{m.home}/.jupyter")),
    ("user-site", lambda m: m.set(user_site=f"{m.home}/.local/lib/site-packages")),
    ("shell", lambda m: m.env.update(SHLVL="0")),
    ("shell", lambda m: m.env.update(PWD=str(m.home))),
    ("user-settings", lambda m: m.facts.settings.append(f"{m.home}/.jupyter/sandbox.toml")),
    ("user-settings", lambda m: m.own_settings(SECRET)),
    ("user-settings", lambda m: m.own_settings("broken")),
    ("root", lambda m: m.set(root=str(m.home))),
    ("root", lambda m: m.set(root="/", allows_hidden=True)),
    ("root", lambda m: m.facts.private.append(f"{m.home}/work/state")),
    ("environment", lambda m: m.give("env/lib")),
    ("environment", lambda m: m.give("env/lib/package")),
    ("environment", lambda m: m.file("env/bin/bwrap", mode=0o777)),
    ("environment", lambda m: m.file("etc/jupyter_server_config.d/a.json", mode=0o666)),
    ("environment", lambda m: (m.root / "env/bin/git").symlink_to(m.file("home/git"))),
    ("environment", lambda m: m.env.update(PATH=f"{m.home}/bin:{m.env['PATH']}")),
    ("environment", lambda m: m.env.update(PATH=f"{m.env['PATH']}:")),
    ("environment", lambda m: m.facts.import_path.append(f"{m.home}/work")),
    ("extension-manager", lambda m: m.set(installs_extensions=True)),
    ("exports", lambda m: m.set(host_exporters=["PDFExporter"])),
    ("server-proxy", lambda m: m.server.extensions.append("jupyter_server_proxy")),
    ("language-servers", lambda m: m.server.extensions.append("jupyter_lsp")),
    ("jupytext", lambda m: m.server.extensions.append("jupyterlab_jupytext")),
    ("other-extension", lambda m: m.server.extensions.append("jupyterlab_git")),
    ("ceiling kernels", lambda m: m.settings.unlink()),
    ("ceiling kernels user-settings", lambda m: (m.settings.unlink(), m.own_settings(CEILING))),
    ("ceiling kernels settings", settings(CEILING + "memroy = 1")),
    ("ceiling kernels settings", lambda m: m.settings.chmod(0o600)),
    ("ceiling-network", settings("[ceiling]\nsandbox_only = true")),
    ("ceiling-network", settings(CEILING.replace('"@pip"', '"a.test", "*:443"'))),
    ("ceiling-network", settings(REMOTE + '[profiles.here]\nengine = "auto"')),
    ("ceiling-network", settings(REMOTE + '[regions.here]\nengine = "bubblewrap"')),
    ("ceiling-file environment", lambda m: m.settings.chmod(0o666)),
    ("ceiling-file environment", lambda m: m.give("etc")),
    ("secrets", settings(CEILING + SECRET)),
    ("docker", lambda m: m.socket("usual.sock", 0o666)),
    ("docker", lambda m: m.env.update(DOCKER_HOST=m.socket("named.sock", 0o666))),
    ("docker", lambda m: m.env.update(DOCKER_HOST="tcp://a.test:2375")),
    ("docker", lambda m: m.settings.write_text(f'{CEILING}[regions.r]\nhost = "{m.socket("r.sock", 0o666)}"')),
    ("cluster", lambda m: m.file("account/token")),
    ("cluster", lambda m: m.file("home/.kube/config")),
    ("cluster", lambda m: m.env.update(KUBECONFIG=f"/nowhere:{m.file('kubeconfig')}")),
    ("cluster", lambda m: m.settings.write_text(f'{CEILING}[kubernetes]\nkubeconfig = "{m.file("k")}"')),
    ("cluster", lambda m: m.settings.write_text(f'{CEILING}[regions.r]\nkubeconfig = "{m.file("k")}"')),
    ("domains", callback("/user/ada/oauth_callback")),
    ("domains", callback("https://hub.test/user/ada/oauth_callback")),
]
CLOSED = [
    ("", lambda m: None),
    ("", settings(REMOTE)),
    ("", settings(CEILING.replace("@pip", "*.a.test"))),
    ("", lambda m: m.set(user_site=f"{m.root}/env/user")),
    ("", lambda m: m.set(allows_hidden=True)),
    ("", lambda m: (m.root / "env/bin/off").symlink_to("/dev/null")),
    ("", lambda m: m.socket("usual.sock", 0o660)),
    ("", lambda m: m.env.update(DOCKER_HOST=m.socket("rootless.sock", 0o600, UID))),
    ("", lambda m: m.env.update(DOCKER_HOST="tcp://a.test:2376", DOCKER_CERT_PATH=f"{m.root}/no-keys")),
    ("", lambda m: m.file("account/token", mode=0o600)),
    ("", lambda m: (m.env.pop("JUPYTERHUB_SERVICE_PREFIX"), m.env.pop("JUPYTERHUB_OAUTH_CALLBACK_URL"))),
]


@pytest.mark.parametrize(("names", "change"), OPEN + CLOSED)
def test_exactly_what_is_open_is_listed(machine, names, change):
    change(machine)
    found = machine.judge()
    assert sorted(bypass["name"] for bypass in found) == names.split()
    assert all(bypass["message"] and bypass["hint"] for bypass in found)


def test_the_guide_has_every_way():
    guide = Path(__file__).parents[2].joinpath("docs/admin/hub.md").read_text()
    assert [name for names, _ in OPEN for name in names.split() if f"`{name}`" not in guide] == []


def test_names_are_shown_as_text_and_passwords_are_not(machine):
    machine.server.extensions.append("a\x1b[2Jb")
    machine.env["DOCKER_HOST"] = "ssh://ada:CANARY@a.test"
    said = " ".join(bypass["message"] + bypass["hint"] for bypass in machine.judge())
    assert "a\\x1b[2Jb" in said and "ssh://a.test" in said and "\x1b" not in said and "CANARY" not in said


def test_a_path_can_be_changed_through_any_step_on_its_way(machine):
    root = machine.root
    (root / "sticky/roots").mkdir(parents=True)
    (root / "sticky").chmod(0o1777)
    (root / "home/roots").mkdir()
    (root / "etc/hers").symlink_to("../home/work")
    (root / "etc/ours").symlink_to(root / "env")
    (root / "etc/loop").symlink_to("loop")
    machine.file("etc/read-only", mode=0o444)
    machine.give("etc/read-only")
    expected = {
        **dict.fromkeys(("sticky/new", "home/roots/a", "etc/hers/a/b", "etc/read-only", "env/../home/a"), True),
        **dict.fromkeys(("sticky/roots/a", "etc/ours/lib", "etc/new/a", "etc/loop", "etc/sandbox.toml/a"), False),
    }
    assert as_user(lambda: {path: checks.can_change(f"{root}/{path}") for path in expected}) == expected


def test_the_list_is_due_under_a_hub_or_an_administrators_ceiling(machine):
    def is_due():
        return as_user(lambda: doctor.has_policy(machine.facts))

    machine.judge()
    hubs = machine.env.pop("JUPYTERHUB_SERVICE_PREFIX")
    assert is_due()
    machine.settings.write_text("[profiles.default]")
    machine.own_settings(CEILING)
    assert not is_due()
    machine.env["JUPYTERHUB_SERVICE_PREFIX"] = hubs
    assert is_due()


def test_a_dead_servers_record_is_not_taken_for_a_live_ones(machine, monkeypatch):
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(machine.root))

    def names():
        bypasses = doctor.find_bypasses(client.base_caller(), always=True)
        return {bypass.name for bypass in bypasses} & {
            "no-server",
            "extension",
            "terminals",
        }

    machine.set(has_terminals=True)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as server:
        machine.file("jpserver-0.json", "{")
        machine.file(f"jpserver-{server.pid}.json", json.dumps({"pid": server.pid, "base_url": "/"}))
        record = machine.file(f"sandbox-server-{server.pid}.json", msgspec.json.encode(machine.facts).decode())
        assert names() == {"terminals"}
        os.utime(record, (0, 0))  # an earlier server with the same id left it
        assert names() == {"extension"}
        server.kill()
    assert names() == {"no-server"}


@pytest.mark.slow
def test_with_no_policy_doctor_lists_them_only_when_asked(world):
    assert world.json("doctor")["bypasses"] is None
    assert "WARN  no-server" in world.cli("doctor", "--bypasses").stdout


@pytest.mark.slow
def test_domains_of_users_need_a_hub(world):
    command = ["serve-previews", "--cert", world.settings, "--subdomain-host", "https://hub.test"]
    assert "Name the Hub's proxy with --hub" in world.cli(*command, status=1).stderr
    assert "is not a Hub's URL" in world.cli(*command[:-1], "hub.test", "--hub", "http://a.test", status=1).stderr
