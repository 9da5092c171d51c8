"""Run by scripts/test-systemd as root of a throwaway machine: the shared gateway's unit, set up as the manual says."""

import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import trustme

from sandbox_kernel import Sandbox
from tests.support import daemons
from tests.support.internet import FETCH, Internet
from tests.support.shared import ROLES
from tests.support.waiting import eventually
from tests.support.world import World
from tests.vm.throwaway import shell

KEY, TOKEN, FOLDER = "canary-of-the-course", "the-token-of-ada", Path("/etc/sandbox-kernel")
HUB = f"""
import asyncio, jupyterhub.proxy

class NoProxy(jupyterhub.proxy.Proxy):
    "Only the Hub's API is called."
    should_start = False
    add_route = delete_route = lambda *_: asyncio.sleep(0)
    get_all_routes = lambda _: asyncio.sleep(0, {{}})

c.JupyterHub.proxy_class, c.JupyterHub.authenticator_class = NoProxy, "null"
c.Authenticator.allowed_users, c.JupyterHub.api_tokens = {{"ada"}}, {{"{TOKEN}": "ada"}}
{ROLES}
"""
SETTINGS = f"""
[service]
listen = "127.0.0.1:8443"
cert_file = "{FOLDER}/cert.pem"
key_file = "{FOLDER}/key.pem"
hub_api = "http://127.0.0.1:8081/hub/api"

[profiles.default]
engine = "docker"
image = "guest"
secrets.KEY = {{{{ from_file = "{FOLDER}/course-key", hosts = ["api.example.test"] }}}}

[network]
ca_file = "{FOLDER}/upstream.pem"
routes = {{{{ "api.example.test:443" = "127.0.0.1:{{port}}" }}}}
"""


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    def is_up():
        assert process.poll() is None
        try:
            return urllib.request.urlopen("http://127.0.0.1:8081/hub/api").status
        except OSError:
            return False

    ((folder := tmp_path_factory.mktemp("hub")) / "jupyterhub_config.py").write_text(HUB)
    with subprocess.Popen([sys.executable, "-m", "jupyterhub", "--log-level=WARN"], cwd=folder) as process:
        eventually(is_up, 600)
        yield
        process.kill()


@pytest.fixture(scope="module")
def api(hub):
    """The keyed server. Meanwhile the unit is enabled, and this process is a user of the Hub."""
    Path("/etc/docker/daemon.json").write_text('{"bridge": "none", "iptables": false}')
    shell("systemctl restart docker")
    python = (
        "bin lib lib64 usr/lib64 usr/bin/python3* usr/bin/sh usr/bin/dash usr/lib/python3* usr/lib/x86_64-linux-gnu"
    )
    shell(f"cd / && tar -c {python} | docker import - guest")
    with World(engine="remote", start_timeout="10m") as world, Internet(world) as internet:
        api = internet.api("api.example.test:443")
        daemons.write_tls_files(FOLDER, trustme.CA(), "127.0.0.1")
        shutil.copy(FOLDER / "ca.pem", world.root / "service.pem")
        shutil.copy(world.home / "ca.pem", FOLDER / "upstream.pem")
        (FOLDER / "course-key").write_text(KEY)
        (FOLDER / "service.toml").write_text(SETTINGS.format(port=api.port))
        shell("ln -s venv /opt/sandbox-kernel && useradd --system sandbox-gateway")
        shell(f"chown -R sandbox-gateway {FOLDER} && chmod 700 {FOLDER}")
        shell("cp deploy/systemd/sandbox-gateway.service /etc/systemd/system && systemctl enable --now sandbox-gateway")
        world.configure(f'[remote]\nurl = "https://127.0.0.1:8443"\nca_file = "{world.root}/service.pem"')
        os.environ.update(JUPYTERHUB_API_TOKEN=TOKEN, JUPYTERHUB_USER="ada")
        until_started(1)
        yield api
        print(journal())


def journal():
    return shell("journalctl --unit sandbox-gateway --output cat").stdout


def until_started(times):
    eventually(lambda: journal().count("Listening on") == times, 600)


def containers():
    return shell("docker --host unix:///run/docker.sock ps --all --quiet").stdout.split()


def test_confined_as_the_unit_says_it_starts_a_box_that_uses_the_key(api):
    use = FETCH + "print(os.getuid(), fetch('https://api.example.test/', {'X-Api-Key': os.environ['KEY']}), os.environ)"
    with Sandbox.create() as box:
        said = box.exec(["python3", "-c", use], timeout=300).stdout
    assert (said.startswith("60700 hello"), KEY in said, api.header("x-api-key")) == (True, False, [KEY]), said
    pid = shell("systemctl show --value --property MainPID sandbox-gateway").stdout.strip()
    status = dict(line.split(":\t", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    assert (status["Uid"].split()[0] != "0", int(status["CapBnd"], 16), status["NoNewPrivs"]) == (True, 0, "1")


def test_it_comes_back_from_a_kill_with_the_users_files_and_a_stop_leaves_no_container(api):
    with Sandbox.create() as box:
        box.exec("echo kept > ~/file", timeout=300)
        before = containers()
        shell("systemctl kill --signal KILL sandbox-gateway")
        until_started(2)
        assert box.exec("read line < ~/file; echo $line", timeout=300).stdout == "kept\n"
        eventually(lambda: len(now := containers()) == 1 and now != before, 300)
        shell("systemctl stop sandbox-gateway")
        assert containers() == []
        assert shell("systemctl show --value --property Result sandbox-gateway").stdout == "success\n"
        shell("systemctl start sandbox-gateway")
        until_started(3)
    assert "Traceback" not in journal()
