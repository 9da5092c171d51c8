"""bubblewrap inside a real container, under the manual's options and under fewer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support import extra_packages, nested
from tests.support.container_checks import CONFINED
from tests.support.snippets import snippet

PROFILE = nested.CHECKOUT / "deploy/nested/seccomp.json"
SECCOMP = ("--security-opt", "seccomp=deploy/nested/seccomp.json")
PROC = ("--security-opt", "systempaths=unconfined")
NEW_USER, NEW_MOUNTS = 0x10000000, 0x20000
TO_START = {"mount", "pivot_root", "sethostname", "umount2", "unshare"}
TO_ATTACH = {"fsconfig", "fsmount", "fsopen", "mount_setattr", "move_mount", "open_tree", "setns"}
# Docker's default has gained these since the release in Debian 12.
RECENT = {"cachestat", "fchmodat2", "futex_requeue", "futex_wait", "futex_wake", "map_shadow_stack", "mseal"}
RECENT |= {"pkey_alloc", "pkey_free", "pkey_mprotect", "process_vm_readv", "process_vm_writev"}
OF_OTHER_MACHINES = {"arch_prctl", "riscv_flush_icache", "riscv_hwprobe"}
SPAWN = """
import asyncio, json, sys, types
from dockerspawner import DockerSpawner
from traitlets.config import Config

snippet, image, folders = json.loads(sys.argv[1])
exec(snippet, {"c": (config := Config())})
user = types.SimpleNamespace(name="ada", escaped_name="ada", url="/user/ada/", id=1)
hub = types.SimpleNamespace(api_url="http://hub.test/api", public_host="", base_url="/hub/")
spawner = DockerSpawner(config=config, user=user, hub=hub, image=image, cmd=["jupyter-sandbox", "doctor"])
spawner.read_only_volumes = {folder: folder for folder in folders}
spawner.network_name = "none"
print(asyncio.run(spawner.create_object())["Id"])
"""


def allowed(profile):
    return {name for rule in profile["syscalls"] if rule["action"] == "SCMP_ACT_ALLOW" for name in rule["names"]}


def test_the_profile_is_what_its_script_prints():
    printed = subprocess.check_output([sys.executable, PROFILE.with_name("make_seccomp.py")], text=True)
    assert PROFILE.read_text() == printed, "Run the command at the top of deploy/nested/make_seccomp.py."


def test_the_pod_asks_for_what_docker_run_does():
    spec = yaml.safe_load(snippet("admin/containers.md", "pod"))["spec"]
    options = dict(value.partition("=")[::2] if "opt" in name else (name, value) for name, value in nested.options())
    assert spec["hostUsers"] is False
    assert spec["containers"][0]["securityContext"] == {
        "runAsUser": int(options.pop("--user")),
        "capabilities": {"drop": [options.pop("--cap-drop")]},
        "allowPrivilegeEscalation": options.pop("no-new-privileges", None) is None,
        "seccompProfile": {"type": options.pop("seccomp") and "Localhost", "localhostProfile": "sandbox-kernel.json"},
        "procMount": {"unconfined": "Unmasked"}[options.pop("systempaths")],
        "appArmorProfile": {"type": "Localhost", "localhostProfile": options.pop("apparmor")},
    }
    assert options == {}


@pytest.mark.slow
def test_the_profile_adds_only_its_own_calls_to_the_daemons_default(dockerd):
    with nested.running(dockerd, [("--cap-drop", "ALL")]) as id:
        shim = psutil.Process(dockerd.api.inspect_container(id)["State"]["Pid"]).parent()
        default = json.loads(Path(shim.cwd(), "config.json").read_text())["linux"]["seccomp"]
    added = allowed(json.loads(PROFILE.read_text())) - allowed(default) - RECENT - OF_OTHER_MACHINES
    assert added == TO_START | TO_ATTACH
    script = "for more in '' --net --pid; do unshare --user $more true; echo $?; done"
    assert nested.run(dockerd, nested.options(), "sh", "-c", script).stdout.split() == ["0", "1", "1"]


@pytest.mark.slow
def test_a_kernel_starts_warm_and_is_confined(dockerd):
    seen = nested.visit(dockerd, nested.options(), "notebook_in_a_new_folder")
    assert seen == {**CONFINED, "warm": True, "name server": True, "outlives a replaced file": True}


@pytest.mark.slow
def test_with_only_bubblewraps_calls_it_starts_cold_and_is_as_confined(dockerd, tmp_path):
    profile = json.loads(PROFILE.read_text())
    profile["syscalls"] = [rule for rule in profile["syscalls"] if set(rule["names"]) != TO_ATTACH]
    (tmp_path / "less.json").write_text(json.dumps(profile))
    options = [*nested.options(SECCOMP), ("--security-opt", f"seccomp={tmp_path}/less.json")]
    seen = nested.visit(dockerd, options, "notebook_in_a_new_folder")
    assert seen == {**CONFINED, "warm": False, "name server": False, "outlives a replaced file": False}


@pytest.mark.slow
@pytest.mark.parametrize("option", [SECCOMP, PROC, ("--user", "1000")], ids=["seccomp", "proc", "user"])
def test_without_one_option_no_kernel_starts_and_the_error_names_that_one(dockerd, option):
    seen = nested.visit(dockerd, nested.options(option), "refusal")
    assert (seen["reason"], seen["left"]) == ("engine_unavailable", [])
    fix = "`--user`" if option[0] == "--user" else f"`{' '.join(option)}`"
    assert fix in seen["hint"]
    assert fix in seen["doctor"]


@pytest.mark.slow
def test_each_call_that_the_profile_adds_is_needed(dockerd):
    to_start = [["clone", NEW_USER], ["unshare", NEW_USER], *([name] for name in TO_START - {"unshare"})]
    to_attach = [["unshare", NEW_MOUNTS], *([name] for name in TO_ATTACH)]
    calls = [["chroot"], *to_attach, *to_start]
    needless, *outcomes = nested.visit(dockerd, nested.options(), "boxes_without", calls)
    assert needless == "attaches"
    assert outcomes[: len(to_attach)] == ["starts cold"] * len(to_attach)
    assert [f"`{' '.join(SECCOMP)}`" in hint for hint in outcomes[len(to_attach) :]] == [True] * len(to_start)


@pytest.mark.slow
def test_dockerspawner_makes_a_container_that_allows_sandboxes(dockerd):
    config = snippet("admin/containers.md", "dockerspawner", {"/etc/jupyterhub/seccomp.json": PROFILE})
    packages = extra_packages.installed("dockerspawner==14.0.0", "escapism")
    env = {**os.environ, "DOCKER_HOST": dockerd.url, "PYTHONPATH": str(packages)}
    wanted = json.dumps([config, nested.outer_image(dockerd), nested.shared_folders()])
    id = subprocess.check_output([sys.executable, "-c", SPAWN, wanted], env=env, text=True).strip()
    try:
        dockerd.api.start(id)
        status, said = dockerd.api.wait(id)["StatusCode"], dockerd.api.logs(id).decode()
        assert (status, "ok    bubblewrap" in said) == (0, True), said
        host = dockerd.api.inspect_container(id)["HostConfig"]
        assert (host["Privileged"], host["CapAdd"], host["CapDrop"]) == (False, None, ["ALL"])
    finally:
        dockerd.api.remove_container(id, force=True)
