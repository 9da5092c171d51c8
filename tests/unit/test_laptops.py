"""Finding Docker, listing an environment, and names on a Mac's disk."""

import asyncio
import os
import signal
import subprocess
import sys
import typing
from unittest.mock import AsyncMock, Mock

import pytest

from sandbox_kernel import SandboxError
from sandbox_kernel.api.commands import Kill
from sandbox_kernel.api.paths import RuntimePaths
from sandbox_kernel.cli.env_image import inventory
from sandbox_kernel.engines.docker import address
from sandbox_kernel.gateway.commands import job_ops
from sandbox_kernel.gateway.commands.history import RunHistory
from sandbox_kernel.planning import workspace
from sandbox_kernel.policy.folders import HostFolders
from sandbox_kernel.policy.regions import Region
from sandbox_kernel.policy.settings import Profile
from sandbox_kernel.store import metrics
from sandbox_kernel.store.store import Store
from sandbox_kernel.store.write_history import GuestWriteHistory
from tests.support import daemons
from tests.support.caseless import ignore_case
from tests.support.laptop import Environment


@pytest.fixture
def docker(tmp_path, monkeypatch):
    """Docker's command, in a home folder of its own. It connects to nothing, and no usual socket is the machine's."""
    monkeypatch.setattr(address, "USUAL_SOCKETS", [path for path in address.USUAL_SOCKETS if "{home}" in path])

    def run(*words, **variables):
        daemons.need("docker")
        env = {"HOME": str(tmp_path), "PATH": os.environ["PATH"], **variables}
        return subprocess.check_output(["docker", "context", *words], env=env, text=True).strip()

    run.finds = lambda **variables: address.find_address(Region(), {"HOME": str(tmp_path), **variables}).url
    return run


def test_the_daemon_is_the_one_that_dockers_command_would_use(docker, tmp_path):
    other = {"DOCKER_CONFIG": str(tmp_path / "other")}
    for name, where in (("one", {}), ("two", {}), ("three", other)):
        docker("create", name, "--docker", f"host=unix://{tmp_path}/{name}.sock", **where)
    docker("use", "one")
    docker("use", "three", **other)
    named, by_host = {"DOCKER_CONTEXT": "two"}, {"DOCKER_HOST": f"unix://{tmp_path}/host.sock"}
    cases = [{}, named, other, by_host, named | by_host]
    theirs = [docker("inspect", "--format={{.Endpoints.docker.Host}}", **case) for case in cases]
    assert ([docker.finds(**case) for case in cases], len(set(theirs))) == (theirs, 4)
    # As in Docker 28. Debian 12's command takes an empty variable for one that is set.
    assert docker.finds(DOCKER_CONTEXT="", DOCKER_HOST="") == theirs[0]
    assert address.find_address(Region(host="unix:///far"), {"HOME": str(tmp_path)}).url == "unix:///far"


@pytest.mark.parametrize("place", [".docker/run", ".docker/desktop", ".colima/default", ".orbstack/run", ".rd"])
def test_with_the_default_context_a_desktops_own_socket_is_found(docker, tmp_path, place):
    with pytest.raises(SandboxError, match="Docker is not running"):
        docker.finds(DOCKER_CONTEXT="default")
    (tmp_path / place).mkdir(parents=True)
    (tmp_path / place / "docker.sock").touch()
    assert docker.finds() == docker.finds(DOCKER_CONTEXT="default") == f"unix://{tmp_path}/{place}/docker.sock"


def test_a_context_that_cannot_be_used_is_an_error_and_no_other_daemon_is_tried(docker, tmp_path):
    (tmp_path / ".rd").mkdir()
    (tmp_path / ".rd/docker.sock").touch()
    docker("create", "by-ssh", "--docker", "host=ssh://far.test")
    docker("create", "open", "--docker", "host=tcp://far.test:2375")
    for name, words in {"by-ssh": "ssh -N -L", "open": "needs TLS", "opne": "Did you mean 'open'"}.items():
        with pytest.raises(SandboxError, match=words):
            docker.finds(DOCKER_CONTEXT=name)
    with pytest.raises(SandboxError, match="not a full path"):
        docker.finds(DOCKER_CONFIG=".docker")
    for text in ("{", "[1]", '{"currentContext": 1}', "[" * 100_000):
        (tmp_path / ".docker/config.json").write_text(text)
        with pytest.raises(SandboxError, match=r"cannot be read from .*config\.json"):
            docker.finds()
    (tmp_path / ".docker/config.json").write_text("")
    assert docker.finds().endswith("/.rd/docker.sock")


def test_an_environment_is_listed_past_broken_records_and_without_its_folders_modules(tmp_path, monkeypatch):
    environment = Environment(tmp_path / "env", has_jupyter=False)
    environment.install("Good_Name", "1!2.0rc1")
    environment.install("--index-url=x")
    environment.install("odd_origin", **{"direct_url.json": "["})
    (environment.packages / "empty-1.dist-info").mkdir()
    (environment.packages / "binary-1.dist-info").mkdir()
    (environment.packages / "binary-1.dist-info/METADATA").write_bytes(b"\xff")
    (tmp_path / "project/old.egg-info").mkdir(parents=True)
    (tmp_path / "project/old.egg-info/PKG-INFO").write_text("Name: old\nVersion: 1\n")
    (environment.packages / "easy-install.pth").write_text(f"{tmp_path}/project\n")
    (tmp_path / "json.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    found = inventory.take_inventory(str(environment.python))
    assert (found.python, found.wanted) == ("{}.{}".format(*sys.version_info), {"good-name": "1!2.0rc1"})
    assert found.skipped == {
        "-index-url=x": inventory.UNREADABLE,
        "binary-1-dist-info": inventory.UNREADABLE,
        "odd-origin": inventory.LOCAL,
        "old": inventory.EDITABLE,
    }
    monkeypatch.setattr(inventory, "MAX_PACKAGES", 0)
    with pytest.raises(SandboxError, match="may get 0"):
        inventory.take_inventory(str(environment.python))


def test_the_home_folder_is_no_workspace_in_any_letter_case(tmp_path, monkeypatch):
    (home := tmp_path.resolve() / "Users/me").mkdir(parents=True)
    (home / "Project").mkdir()
    ignore_case(tmp_path.resolve(), monkeypatch)

    def chosen(path):
        marks = GuestWriteHistory(Store(RuntimePaths(tmp_path / "state", tmp_path / "runtime")))
        return workspace.choose(f"{tmp_path}/{path}", Profile(), HostFolders(homes=[str(home)]), marks).path

    assert (chosen("users/ME"), chosen("users/ME/project")) == (f"{home}/sandbox-workspace", f"{home}/Project")


def test_a_job_gets_linuxs_signals_from_a_mac(monkeypatch):
    call = Mock()
    entry = call.sandbox.feature(RunHistory).job.return_value
    entry.process, entry.ended.wait, entry.ended.is_set = AsyncMock(), AsyncMock(), lambda: False
    names = typing.get_args(typing.get_type_hints(Kill)["signal"])
    monkeypatch.setattr(
        job_ops,
        "signal",
        Mock(Signals={f"SIG{n}": signal.Signals[f"SIG{n}"] for n in names} | {"SIGUSR1": 30, "SIGUSR2": 31}),
    )
    for name in names:
        asyncio.run(job_ops.kill(call, Kill(job=1, signal=name)))
    assert [sent.args[0] for sent in entry.process.signal.call_args_list] == [15, 2, 1, 9, 10, 12]


def test_gauges_outlast_a_change_of_a_macs_host_name(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_SANDBOX_HOME", str(tmp_path))
    monkeypatch.setattr(metrics, "machine_name", lambda: "a-macs-uuid")
    monkeypatch.setattr(RuntimePaths, "is_alive", lambda *_: True)
    metrics.Metrics(RuntimePaths.locate()).write("g", {}, {("gateways", ""): 1})
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Darwin", "cafe.local", "", "", "")))
    assert metrics.Metrics(RuntimePaths.locate()).read() == {("gateways", ""): 1}
