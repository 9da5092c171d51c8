"""A shared gateway that runs apart from its Hub: quotas, shards, restarts, and what goes wrong."""

import asyncio
import configparser
import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
import trustme

from sandbox_kernel import Sandbox, SandboxError
from sandbox_kernel.policy.remote_policy import shard_of
from tests.support import daemons
from tests.support.hub import Hub
from tests.support.internet import FETCH, Internet
from tests.support.sandboxes import refusal
from tests.support.shared import ROLES, Shared, become
from tests.support.waiting import eventually
from tests.support.world import World

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hub(dockerd):
    dockerd.kernel_image()
    with Hub(ROLES) as hub:
        hub.head = hub.add_user("head", admin=True)
        yield hub


@pytest.fixture(scope="module")
def home(hub):
    with World(engine="remote") as world:
        yield world


@pytest.fixture
def shared(hub, home, dockerd, request):
    """Not yet started. The world is that of a new user."""
    shared = Shared(hub, dockerd, request.node.name[5:25])
    shared.user = hub.add_user(f"user{shared.port}")
    become(shared.user)
    home.configure(shared.section())
    shared.write(shared.settings())
    yield shared
    assert (dockerd.containers(), dockerd.volumes()) == ([], [])


def test_a_kernel_is_told_why_and_loses_no_file_when_the_service_stops_or_is_killed(shared, home, dockerd):
    assert "cannot be reached" in refusal().message
    with shared.running(), ThreadPoolExecutor() as pool:
        kernel = home.kernel()
        kernel.ok("import os; open(os.path.expanduser('~/installed'), 'w').write('kept')")
        for number, why in ((signal.SIGTERM, "the shared gateway was stopped"), (signal.SIGKILL, "was lost")):
            (files,) = (name for name in dockerd.volumes() if "-files-" in name)
            shared.process.send_signal(number)
            shared.process.wait()
            eventually(lambda: not dockerd.containers() and not kernel.manager.is_alive())
            with open(f"{dockerd.api.inspect_volume(files)['Mountpoint']}/{why}", "w") as unsynced:
                unsynced.write("last words")
            starting = pool.submit(shared.start)
            kernel.restart()  # as Jupyter would, before the service is back
            starting.result()
            said = kernel.ok("import os; print(open(os.path.expanduser('~/installed')).read())").stdout
            assert why in said and said.endswith("\nkept\n")
            assert (home.workspace / why).read_text() == "last words"
        kernel.close()


@pytest.mark.exhaustive
def test_volumes_that_are_left_go_in_time_and_a_user_who_comes_back_is_told(shared, home, dockerd):
    shared.write(shared.settings(service='keep_volumes = "1s"'))
    with shared.running():
        kernel = home.kernel()
        kernel.ok("open('work', 'w').write('synced')")
        with Sandbox.create() as other:
            other.exec("touch ~/file")
            first = min(shared.ok(shared.hub.head.token, "sandboxes"), key=lambda each: each["started"])["id"]
            shared.ok(shared.hub.head.token, "stop", {"sandbox": first})
            eventually(lambda: not any(first in name for name in dockerd.volumes()))
            assert other.exec("test -e ~/file").exit_code == 0
        kernel.restart()
        said = kernel.ok("print(open('work').read())").stdout
        assert "synced" in said and "no longer had this sandbox's home folder" in said
        kernel.close()


def test_a_user_cannot_pile_up_volumes(shared, dockerd):
    async def leave(*names):
        for name in names:
            async with shared.shell(shared.user, name) as box:
                found = await box.run("ls /work; touch /work/mark")
        return found

    shared.write(shared.settings("[ceiling]\nsandboxes = 1"))
    with shared.running():
        assert asyncio.run(leave("a", "b", "a")) == "mark\n"
        assert asyncio.run(leave("c", "b")) == ""
        for name in "abc":
            shared.ok(shared.user.token, "release", {"sandbox": f"own-{name}", "volumes": []})


def test_quotas_go_by_group_and_by_user_and_outlast_a_restart(shared, hub):
    def download(box, size):
        return box.exec(["python3", "-c", f"{FETCH}\nprint(fetch('https://a.test/bytes?n={size}')[:60])"], timeout=100)

    hub.add_to_group("limited", shared.user)
    with Internet(SimpleNamespace(home=shared.folder)) as internet:
        port = internet.api("a.test:443").port
        more = f"""
            allow_net = ["a.test"]
            [groups.limited]
            quota = {{ cpu = "3s", egress = "300KiB" }}
            [groups."*"]
            [network]
            ca_file = "{shared.folder}/ca.pem"
            routes = {{ "a.test:443" = "127.0.0.1:{port}" }}
        """
        shared.write(shared.settings(more))
        with shared.running():
            with Sandbox.create() as box, Sandbox.create() as second:
                assert "xxx" in download(box, 200_000).stdout
                assert "xxx" not in download(second, 2_000_000).stdout
                assert "egress quota is used up" in str(download(box, 10).notices)
                with pytest.raises(SandboxError, match="the cpu quota is used up"):
                    box.exec("while :; do :; done", timeout=100)
            shared.stop()
            shared.start()
            assert refusal().reason == "quota_exceeded"
            become(hub.add_user("unlimited"))
            with Sandbox.create() as box:
                assert "xxx" in download(box, 2_000_000).stdout
    shared.write(shared.settings(service='keep_volumes = "0.2s"'))
    with shared.running():
        eventually(lambda: not shared.daemon.volumes())


def test_each_user_has_one_shard_and_an_administrator_sees_all(shared, hub, home, dockerd):
    shards = [shared, Shared(hub, dockerd, "second", shared.authority)]
    for number, each in enumerate(shards, 1):
        each.write(each.settings(service=f"shard = {number}\nshards = 2"))
    home.configure(f'[remote]\nurl = ["{shards[0].url}", "{shards[1].url}"]\nca_file = "{shared.ca_file}"')
    names = [next(name for n in range(99) if shard_of(name := f"pupil{n}", 2) == number) for number in (1, 2)]
    with shards[0].running(), shards[1].running():
        boxes = []
        for user, other in zip(map(hub.add_user, names), reversed(shards), strict=True):
            become(user)
            boxes.append(Sandbox.create())
            assert other.refusal(user.token, "terms", {"profile": "default"}) == "forbidden"
        assert [[box["user"] for box in each.ok(hub.head.token, "sandboxes")] for each in shards] == [
            [n] for n in names
        ]
        listed = home.cli("admin", "list", env={**os.environ, "JUPYTERHUB_API_TOKEN": hub.head.token}).stdout
        assert [line.split()[1] for line in listed.splitlines()[1:]] == names
        for box in boxes:
            box.destroy()


def test_nothing_starts_without_a_proven_service_a_token_and_a_hub(shared, hub, home):
    with shared.running():
        Sandbox.create().destroy()
        trustme.CA().cert_pem.write_to_path(hub.root / "another.pem")
        home.configure(shared.section().replace(str(shared.ca_file), f"{hub.root}/another.pem"))
        assert "did not prove who it is" in refusal().message
        home.configure(shared.section().replace("https", "http"))
        assert "needs TLS" in refusal().message
        home.configure("")
        assert "address is not set" in refusal().message
        home.configure(shared.section())
        del os.environ["JUPYTERHUB_API_TOKEN"]
        assert refusal().reason == "not_logged_in"
        second = subprocess.run(shared.process.args, capture_output=True, text=True, timeout=60)
        assert (second.returncode, second.stderr.startswith("Error: Another shared gateway uses")) == (1, True)
    become(hub.add_user("newcomer"))  # one who has been answered before would wait for it to come back
    shared.write(shared.settings().replace(str(hub.hub_port), str(hub.hold_port())))
    with shared.running():
        assert "cannot ask the Hub" in refusal().message


def test_the_systemd_unit_is_valid_and_its_command_needs_only_dockers_group(shared, hub, dockerd):
    daemons.need("systemd-analyze")
    text = (Path(__file__).parents[2] / "deploy/systemd/sandbox-gateway.service").read_text()
    text = text.replace("/opt/sandbox-kernel", sys.prefix).replace("/etc/sandbox-kernel", str(shared.folder))
    (file := shared.folder / "sandbox-gateway.service").write_text(text)
    verified = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
    assert (verified.returncode, file.name in verified.stderr) == (0, False), verified.stderr
    (unit := configparser.ConfigParser()).read_string(text)
    account = hub.add_user(unit["Service"]["User"])
    for path in (shared.folder, *shared.folder.iterdir()):
        os.chown(path, account.uid, account.uid)
    os.link(dockerd.socket, door := hub.root / "docker.sock")
    as_it = "setpriv", f"--reuid={account.uid}", f"--regid={account.uid}", "--no-new-privs", "--bounding-set=-all"
    for groups, works in ((f"--groups={door.stat().st_gid}", True), ("--clear-groups", False)):
        with shared.running(
            *hub.inside(*as_it, groups, *unit["Service"]["ExecStart"].split()), DOCKER_HOST=f"unix://{door}"
        ):
            if works:
                with Sandbox.create() as box:
                    assert box.exec("id -u").stdout == "60700\n"
            else:
                assert refusal().reason == "engine_unavailable"


@pytest.mark.exhaustive
def test_a_box_ends_when_its_user_loses_its_profile_and_a_missing_key_is_waited_for(shared, hub):
    groups = '[profiles.large]\n[groups.staff]\nprofiles = ["large"]\n[groups."*"]\n'
    hub.add_to_group("staff", shared.user)
    shared.write(shared.settings(groups))
    with shared.running(), Sandbox.create() as box:
        become(hub.add_user("always-a-student"))
        with Sandbox.create() as other:
            key = f'secrets.KEY = {{ from_file = "{shared.folder}/late", hosts = ["a.test"] }}\n'
            shared.write(shared.settings(key + groups.replace("groups.staff", "groups.renamed")))
            eventually(lambda: "late cannot be read" in shared.log.read_text())
            assert box.status().state == "running"
            (shared.folder / "late").write_text("value")
            eventually(lambda: box.status().state == "stopped" and other.status().secrets == ["KEY"], 60)
            assert other.status().state == "running"


def test_a_box_that_ends_by_itself_is_charged_and_volumes_are_removed_once_docker_is_back(shared, hub, dockerd):
    async def brief():
        async with shared.shell(shared.user, "brief") as box:
            box.writer.write(b"sleep 1; exit\n")
            await box.reader.read()

    os.link(dockerd.socket, door := shared.folder / "docker.sock")
    shared.write(shared.settings(service='keep_volumes = "2s"'))
    with shared.running(DOCKER_HOST=f"unix://{door}"):
        asyncio.run(brief())
        door.unlink()
        shared.ok(shared.user.token, "release", {"sandbox": "own-brief", "volumes": []})
        assert dockerd.volumes()
        (use,) = shared.ok(hub.head.token, "usage", {"user": shared.user.name})
        assert use["cpu_seconds"] > 0 and use["memory_hours"] > 0
        os.link(dockerd.socket, door)
        eventually(lambda: not dockerd.volumes())


def test_a_renewed_certificate_is_taken_up(shared):
    with shared.running():
        shared.ok(shared.user.token, "terms", {"profile": "default"})
        renewed = daemons.write_tls_files(shared.folder / "renewed", trustme.CA(), "127.0.0.1")
        for name in ("cert.pem", "key.pem"):
            (renewed / name).rename(shared.folder / name)
        (renewed / "ca.pem").rename(shared.ca_file)

        def is_trusted():
            with contextlib.suppress(requests.exceptions.SSLError):
                return shared.ok(shared.user.token, "terms", {"profile": "default"})

        eventually(is_trusted)


@pytest.mark.exhaustive
def test_a_revoked_token_loses_its_box_and_may_only_give_its_volumes_back(shared, hub, dockerd):
    async def work():
        async with shared.shell(shared.user) as box:
            assert await box.run("echo running") == "running\n"
            for token in hub.ok("GET", f"{shared.user.path}/tokens")["api_tokens"]:
                hub.ok("DELETE", f"{shared.user.path}/tokens/{token['id']}")
            assert await asyncio.wait_for(box.read(), 150) == b""
            assert "does not know that token" in box.ended_because

    with shared.running():
        asyncio.run(work())
        own = {"sandbox": "own-same", "volumes": []}
        assert {shared.refusal(shared.user.token, "discard", own), shared.refusal("never", "release", own)} == {
            "not_logged_in"
        }
        assert dockerd.volumes()
        shared.ok(shared.user.token, "release", own)
