"""A notebook and an SDK client work, while one thing after another is killed under them.

The seed fixes the order of the kills, the pauses before them and what the clients choose to do. What a kill
interrupts also depends on the machine's speed.
"""

import contextlib
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator

import docker
import psutil

from sandbox_kernel import Sandbox, SandboxError
from sandbox_kernel.planning.agent_bundle import READY
from tests.support.jupyter import Server
from tests.support.world import World

from .harness import Checks, Options, note, serve, world_on
from .leaks import LeakTracker, descendants, is_sandboxed
from .users import TIMEOUT, VOLUME, NotebookUser, SdkUser, User, WorkLog, content

_VICTIMS = ("kernel", "agent", "container", "dockerd", "gateway", "Jupyter")
_LONGEST_PAUSE = 2.0
_POLL = 0.5


def run(engine: str, options: Options, checks: Checks) -> None:
    rng = random.Random(options.seed)
    with world_on(engine, f'volumes = {{ "{VOLUME}" = "notebook" }}') as world:
        leaks = LeakTracker(world)
        work_log = _new_work_log(world)
        notebook = NotebookUser("notebook", work_log, options.seed)
        sdk = SdkUser("sdk", work_log, options.seed)
        notebook.server = serve(world, _POLL)
        order = [victim for victim in _VICTIMS if victim != "dockerd" or world.daemon] * options.kills
        rng.shuffle(order)
        pauses = [rng.uniform(0, _LONGEST_PAUSE) for _ in order]
        stuck: list[str] = []
        escaped: list[str] = []
        slowest = 0.0
        done = Counter[str]()
        try:
            for user in (notebook, sdk):
                user.start()
            stuck += _wait_for_writes([notebook, sdk], "the start")
            for number, (victim, pause) in enumerate(zip(order, pauses, strict=True)):
                if stuck or work_log.hangs:
                    break
                time.sleep(pause)
                leaks.remember_ids()
                _kill(victim, world, notebook, rng)
                done[victim] += 1
                started_at = time.monotonic()
                escaped += _unsandboxed()
                stuck += _wait_for_writes([notebook, sdk], f"kill {number}, of the {victim}")
                slowest = max(slowest, time.monotonic() - started_at)
                escaped += _unsandboxed()
        finally:
            for user in (notebook, sdk):
                user.stopping.set()
            for user in (notebook, sdk):
                user.join(4 * TIMEOUT)
        note("killed: " + ", ".join(f"{victim} {done[victim]}" for victim in _VICTIMS if done[victim]))
        checks.none(f"no call goes unanswered for {TIMEOUT} s", work_log.hangs)
        checks.none("each error is one that a client can expect", work_log.unexpected_errors)
        checks.none(f"both clients work again after each kill, within {slowest:.1f} s", stuck)
        if work_log.outside.exists():
            escaped.append("code wrote outside")
        checks.none("nothing runs outside a sandbox", escaped)
        checks.none("no sandbox outlasts its client's use of it", _abandoned_sandboxes(notebook.server))
        leaks.remember_ids()
        notebook.server.stop()
        _check_kept(work_log, checks)
        checks.none("nothing is left", leaks.after_stop())


def _new_work_log(world: World) -> WorkLog:
    work_log = WorkLog(world.workspace, world.root / "outside/escaped")
    work_log.outside.parent.mkdir()
    subprocess.run([sys.executable, "-c", work_log.escape_code()], check=True)
    work_log.outside.unlink()  # this proves that the code does create the file when it has no sandbox
    for name in ("notebook", "sdk"):
        Sandbox.volume_create(name)
    with Sandbox.create(workspace=world.workspace) as sandbox:
        sandbox.exec("cat > ~/mark", stdin=content("first"))
        work_log.snapshots.append(sandbox.snapshot_save("first").name)
    return work_log


def _kill(victim: str, world: World, notebook: NotebookUser, rng: random.Random) -> None:
    if victim == "Jupyter":
        notebook.server.process.kill()
        notebook.server.process.wait()
        notebook.server = serve(world, _POLL)
    elif victim == "dockerd":
        world.daemon.kill_and_start_again()
    else:
        deadline = time.monotonic() + TIMEOUT
        while not _kill_one(victim, world, rng):
            if time.monotonic() > deadline:
                raise TimeoutError(f"there is no {victim} to kill")
            time.sleep(0.05)


def _kill_one(victim: str, world: World, rng: random.Random) -> bool:
    """Kill one process or container of a kind. Return False if there is none at the moment."""
    with contextlib.suppress(IndexError, psutil.NoSuchProcess, docker.errors.APIError):
        if victim == "container" and world.daemon:
            world.daemon.api.kill(rng.choice(world.daemon.containers())["Id"])
        elif victim == "gateway":
            rng.choice([process for process in world.gateways() if process in descendants()]).kill()
        else:
            find = {"kernel": _kernels, "agent": _agents, "container": _bubblewraps}[victim]
            rng.choice(find()).kill()
        return True
    return False


def _kernels() -> list[psutil.Process]:
    return [process for process, line, sandboxed in _processes() if sandboxed and "ipykernel_launcher" in line]


def _agents() -> list[psutil.Process]:
    return [process for process, line, sandboxed in _processes() if sandboxed and READY.decode().strip() in line]


def _bubblewraps() -> list[psutil.Process]:
    return [process for process, line, sandboxed in _processes() if not sandboxed and "bwrap --args" in line]


def _unsandboxed() -> list[str]:
    """Describe the kernels and guest agents in this process's namespace. bubblewrap's own arguments name the agent."""
    return [
        f"process {process.pid}: {line[:100]!r}"
        for process, line, sandboxed in _processes()
        if not sandboxed and "python" in line.partition(" ")[0]
        if "ipykernel_launcher" in line or READY.decode().strip() in line
    ]


def _processes() -> Iterator[tuple[psutil.Process, str, bool]]:
    for process, line in descendants().items():
        with contextlib.suppress(OSError):
            yield process, line, is_sandboxed(process)


def _wait_for_writes(users: list[User], after: str) -> list[str]:
    """Wait until each client has completed a new write. Describe those that did not."""
    started_at = time.monotonic()
    while True:
        waiting = [user for user in users if user.last_write_started < started_at]
        if not waiting or time.monotonic() >= started_at + 2 * TIMEOUT:
            break
        time.sleep(0.05)
    return [f"after {after}, the {user.name} client last had: {user.last_error}" for user in waiting]


def _abandoned_sandboxes(server: Server) -> list[str]:
    """Describe the sandboxes that no client uses. A kernel that Jupyter still lists counts as in use."""
    deadline = time.monotonic() + 10
    while True:
        listed = {kernel["id"] for kernel in server.request("GET", "api/kernels").json()}
        found = [f"{sandbox.name} is {sandbox.state}" for sandbox in Sandbox.list() if sandbox.kernel_id not in listed]
        if not found or time.monotonic() > deadline:
            return found
        time.sleep(0.2)


def _check_kept(work_log: WorkLog, checks: Checks) -> None:
    files = work_log.files
    paths = [work_log.workspace / name for name in files]
    lost = [path.name for path in paths if not path.exists() or path.read_text() != content(path.name)]
    checks.none(f"the workspace has all {len(files)} files that were written", lost)
    with Sandbox.create(workspace=work_log.workspace, volumes={VOLUME: "notebook", "/sdk": "sdk"}) as sandbox:
        compare = f"while read n; do case $n in sdk*) cmp $n /sdk/$n;; *) cmp $n {VOLUME}/$n;; esac 2>&1; done"
        lost = sandbox.exec(compare, stdin="".join(f"{name}\n" for name in files), timeout="5m").stdout.splitlines()
        checks.none("so have the volumes", lost)
        # A snapshot whose save was interrupted may be listed or not. If it is listed, it must be complete.
        names = dict.fromkeys([*work_log.snapshots, *(snapshot.name for snapshot in Sandbox.snapshot_list())])
        lost = []
        for name in names:
            try:
                sandbox.snapshot_restore(name)
                if sandbox.exec("cat ~/mark").stdout != content(name):
                    lost.append(f"{name} has other contents")
            except SandboxError as error:
                lost.append(f"{name}: {error}")
        checks.none(f"all {len(names)} snapshots restore, with what was saved", lost)
