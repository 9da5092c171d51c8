"""The SDK beside two other sandboxes, which are installed into .cache/ on first use."""

import contextlib
import importlib
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import docker

from sandbox_kernel import Sandbox
from tests.support.cache import CACHE

from .commands import exec_true
from .measure import interleaved, report, timed
from .rig import Rig, User, was_warm

_LLM_SANDBOX = "llm-sandbox[docker]==0.3.46"
_SANDBOX_RUNTIME = "@anthropic-ai/sandbox-runtime@0.0.78"
_CODE = "print(6 * 7)"


def run(rig: Rig, rounds: int) -> list[bool]:
    return _beside_llm_sandbox(rig, rounds) + _beside_sandbox_runtime(rig, rounds)


def _beside_llm_sandbox(rig: Rig, rounds: int) -> list[bool]:
    if not rig.docker:
        return []
    if not (folder := _install(rig, _LLM_SANDBOX, [sys.executable, "-m", "pip", "install", "--target"])):
        return []
    sys.path.append(str(folder))
    session = importlib.import_module("llm_sandbox").SandboxSession
    image = rig.docker.derive("localhost/peers:1", "ln -s python3 /usr/bin/python")
    with (
        User(rig.docker, pool=1, engine="docker", image=image) as user,
        contextlib.closing(docker.DockerClient(rig.docker.url)) as client,
    ):
        _our_cycle(is_warm=False)
        theirs = partial(timed, partial(_their_cycle, session, client, image))
        times = interleaved({"ours": user.settled(_our_cycle), "theirs": user.settled(theirs)}, rounds)
    return [report("SDK create, run, destroy, Docker", times["ours"], "llm-sandbox", times["theirs"], 0.25)]


def _our_cycle(is_warm: bool = True) -> float:
    started_at = time.perf_counter()
    sandbox = Sandbox.create()
    assert sandbox.run_code(_CODE).stdout == "42\n"
    took = time.perf_counter() - started_at
    assert was_warm(sandbox.id) == is_warm
    return took + timed(sandbox.destroy)


def _their_cycle(session: Any, client: docker.DockerClient, image: str) -> None:
    """Run llm-sandbox at its quickest: with no virtual environment, no network and no grace period to stop."""
    container = {"command": ["sleep", "infinity"], "network_mode": "none", "stop_signal": "SIGKILL"}
    with session(client=client, image=image, skip_environment_setup=True, runtime_configs=container) as sandbox:
        assert sandbox.run(_CODE).stdout == "42\n"


def _beside_sandbox_runtime(rig: Rig, rounds: int) -> list[bool]:
    if absent := [program for program in ("node", "npm", "rg", "socat") if not shutil.which(program)]:
        rig.skip("sandbox-runtime", f"it needs {', '.join(absent)}")
        return []
    if not (folder := _install(rig, _SANDBOX_RUNTIME, ["npm", "install", "--ignore-scripts", "--prefix"])):
        return []
    met = []
    for engine, user in rig.users(pool=0):
        with user, Sandbox.create() as sandbox:
            wrap = partial(user.run, folder / "node_modules/.bin/srt", "true")
            tried = wrap(status=None)
            if tried.returncode:
                rig.skip("sandbox-runtime", f"it does not run here ({_last_line(tried.stderr)})")
                break
            ours = partial(timed, partial(exec_true, sandbox))
            times = interleaved({"ours": ours, "theirs": partial(timed, wrap)}, rounds)
        met.append(report(f'SDK exec("true"), {engine}', times["ours"], "sandbox-runtime", times["theirs"], 0.02))
    return met


def _install(rig: Rig, package: str, command: Sequence[str]) -> Path | None:
    """Install a package once, and return its folder, or None. `command` takes a folder and then the package."""
    folder = CACHE / "peers" / "".join(letter if letter.isalnum() else "-" for letter in package).strip("-")
    mark = folder / "installed"
    if not mark.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        done = subprocess.run([*command, str(folder), package], capture_output=True, text=True)
        if done.returncode:
            rig.skip(package, f"it could not be installed ({_last_line(done.stderr)})")
            return None
        mark.touch()
    return folder


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
