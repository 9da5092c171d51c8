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

import docker
import psutil

from sandbox_kernel import Sandbox, SandboxError
from tests.support.jupyter import Server
from tests.support.world import World

from . import victims
from .checks import Checks, Options, note
from .stage import serve, world_on
from .traces import Traces, descendants
from .users import PATIENCE, VOLUME, NotebookUser, Promises, SdkUser, User, content

_VICTIMS = ("kernel", "agent", "container", "dockerd", "gateway", "Jupyter")
_LONGEST_PAUSE = 2.0
_POLL = 0.5


def run(engine: str, options: Options, checks: Checks) -> None:
    chance = random.Random(options.seed)
    with world_on(engine, f'volumes = {{ "{VOLUME}" = "notebook" }}') as world:
        traces, promises = Traces(world), _promises(world)
        notebook, sdk = NotebookUser("notebook", promises, options.seed), SdkUser("sdk", promises, options.seed)
        notebook.server = serve(world, _POLL)
        order = [victim for victim in _VICTIMS if victim != "dockerd" or world.daemon] * options.kills
        chance.shuffle(order)
        pauses = [chance.uniform(0, _LONGEST_PAUSE) for _ in order]
        stuck, loose, slowest, done = [], [], 0.0, Counter[str]()
        try:
            for user in (notebook, sdk):
                user.start()
            stuck += _until_served([notebook, sdk], "the start")
            for number, (victim, pause) in enumerate(zip(order, pauses, strict=True)):
                if stuck or promises.hangs:
                    break
                time.sleep(pause)
                traces.note()
                _kill(victim, world, notebook, chance)
                done[victim], began = done[victim] + 1, time.monotonic()
                loose += victims.unsandboxed()
                stuck += _until_served([notebook, sdk], f"kill {number}, of the {victim}")
                slowest = max(slowest, time.monotonic() - began)
                loose += victims.unsandboxed()
        finally:
            for user in (notebook, sdk):
                user.leaving.set()
            for user in (notebook, sdk):
                user.join(4 * PATIENCE)
        note("killed: " + ", ".join(f"{victim} {done[victim]}" for victim in _VICTIMS if done[victim]))
        checks.none(f"no call goes unanswered for {PATIENCE} s", promises.hangs)
        checks.none("each error is one that a client can expect", promises.surprises)
        checks.none(f"both clients work again after each kill, within {slowest:.1f} s", stuck)
        checks.none("nothing runs outside a sandbox", loose + ["code wrote outside"] * promises.outside.exists())
        checks.none("no sandbox outlasts its client's use of it", _outlasting(notebook.server))
        traces.note()
        notebook.server.stop()
        _check_kept(promises, checks)
        checks.none("nothing is left", traces.left())


def _promises(world: World) -> Promises:
    promises = Promises(world.workspace, world.root / "outside/escaped")
    promises.outside.parent.mkdir()
    subprocess.run([sys.executable, "-c", promises.escaping()], check=True)
    promises.outside.unlink()  # so with no sandbox, that code does leave it
    for name in ("notebook", "sdk"):
        Sandbox.volume_create(name)
    with Sandbox.create(workspace=world.workspace) as box:
        box.exec("cat > ~/mark", stdin=content("first"))
        promises.snapshots.append(box.snapshot_save("first").name)
    return promises


def _kill(victim: str, world: World, notebook: NotebookUser, chance: random.Random) -> None:
    if victim == "Jupyter":
        notebook.server.process.kill()
        notebook.server.process.wait()
        notebook.server = serve(world, _POLL)
    elif victim == "dockerd":
        world.daemon.kill_and_start_again()
    else:
        deadline = time.monotonic() + PATIENCE
        while not _kill_one(victim, world, chance):
            if time.monotonic() > deadline:
                raise TimeoutError(f"there is no {victim} to kill")
            time.sleep(0.05)


def _kill_one(victim: str, world: World, chance: random.Random) -> bool:
    """False if there is none just now."""
    with contextlib.suppress(IndexError, psutil.NoSuchProcess, docker.errors.APIError):
        if victim == "container" and world.daemon:
            world.daemon.api.kill(chance.choice(world.daemon.containers())["Id"])
        elif victim == "gateway":
            chance.choice([process for process in world.gateways() if process in descendants()]).kill()
        else:
            find = {"kernel": victims.kernels, "agent": victims.agents, "container": victims.bubblewraps}[victim]
            chance.choice(find()).kill()
        return True
    return False


def _until_served(users: list[User], after: str) -> list[str]:
    began = time.monotonic()
    while (waiting := [user for user in users if user.served < began]) and time.monotonic() < began + 2 * PATIENCE:
        time.sleep(0.05)
    return [f"after {after}, the {user.name} client last had: {user.last_error}" for user in waiting]


def _outlasting(server: Server) -> list[str]:
    """A kernel that Jupyter still lists is in use."""
    deadline = time.monotonic() + 10
    while True:
        listed = {kernel["id"] for kernel in server.request("GET", "api/kernels").json()}
        found = [f"{box.name} is {box.state}" for box in Sandbox.list() if box.kernel_id not in listed]
        if not found or time.monotonic() > deadline:
            return found
        time.sleep(0.2)


def _check_kept(promises: Promises, checks: Checks) -> None:
    files = promises.files
    lost = [n for n in files if not (path := promises.workspace / n).exists() or path.read_text() != content(n)]
    checks.none(f"the workspace has all {len(files)} files that were written", lost)
    with Sandbox.create(workspace=promises.workspace, volumes={VOLUME: "notebook", "/sdk": "sdk"}) as box:
        compare = f"while read n; do case $n in sdk*) cmp $n /sdk/$n;; *) cmp $n {VOLUME}/$n;; esac 2>&1; done"
        lost = box.exec(compare, stdin="".join(f"{name}\n" for name in files), timeout="5m").stdout.splitlines()
        checks.none("so have the volumes", lost)
        # One whose saving was cut short may be listed or not. If it is, it must be whole.
        names = dict.fromkeys([*promises.snapshots, *(snapshot.name for snapshot in Sandbox.snapshot_list())])
        lost = []
        for name in names:
            try:
                box.snapshot_restore(name)
                lost += [f"{name} has other contents"] * (box.exec("cat ~/mark").stdout != content(name))
            except SandboxError as error:
                lost.append(f"{name}: {error}")
        checks.none(f"all {len(names)} snapshots restore, with what was saved", lost)
