"""pip replaces the package in a scratch environment, under a Jupyter server and a gateway that run from it.

pip removes one release before it installs the next, so the kernels are also used while there is none. Each is asked
for things that it has not done before, since those are what load code. The new release records who loads it.
"""

import os
import site
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import jupyter_ext
import sandbox_kernel
from tests.support.jupyter import Server, Socket
from tests.support.world import World

from .harness import Checks, Options, serve, world_on
from .leaks import LeakTracker

_DATA = Path(__file__).parents[2] / "data"
_SHARED = {
    "share/jupyter/kernels/sandboxed-python/kernel.json": "kernelspec/kernel.json",
    "etc/jupyter/jupyter_server_config.d/sandbox-kernel.json": "server-config.json",
}
_RECORD_LOADER = """
import os as _os
if _os.path.isdir({folder!r}):
    open(f"{folder}/{{_os.getpid()}} {{_os.getppid()}} {{__name__}}", "w").close()
"""
_START_TICKER = """\
import itertools, threading, time
kept, ticks = "mine", []
threading.Thread(target=lambda: [ticks.append(time.sleep(0.05)) for _ in itertools.count()], daemon=True).start()
"""
_FIRST_USES = {
    "import IPython; IPython.display.Markdown('*rendered*')": "<em>rendered</em>",
    "%sandbox status": "kernel-",
    "%sandbox exec echo $((6 * 7))": "42",
    "import socket; socket.gethostbyname('refused.test')": "Blocked",
    "%sandbox snapshot save saved-{0} --variables": "saved-{0}",
    "%sandbox events": "snapshot-saved",
    "before = len(ticks); time.sleep(0.5); print(kept, len(ticks) > before)": "mine True",
}


def run(engine: str, options: Options, checks: Checks) -> None:
    with world_on(engine) as world:
        leaks = LeakTracker(world)
        loaders = world.root / "loaders"
        python = _environment(world)
        pip = python, "-m", "pip", "--quiet", "--disable-pip-version-check"
        install = *pip, "install", "--no-index", "--no-deps", "--no-compile"
        world.run(*install, _wheel(world.root, "1.0", ""))
        server = serve(world, python=python)
        during = server.start_kernel()
        after = server.start_kernel()
        for kernel in (during, after):
            kernel.run(_START_TICKER)
        (old,) = world.gateways()
        running = after.send("import os\nwhile not os.path.exists('upgraded'): time.sleep(0.05)\nprint('went on')")

        world.run(*pip, "uninstall", "--yes", "sandbox-kernel")
        checks.none("with no release installed, a kernel has its variables and all works", _use(server, during))
        loaders.mkdir()
        world.run(*install, _wheel(world.root, "2.0", _RECORD_LOADER.format(folder=str(loaders))))
        (world.workspace / "upgraded").touch()
        output = str(after.until_state("idle", running))
        checks.that("a cell that ran all the while ends well", "'text': 'went on" in output, output)
        checks.none("with the new release, a kernel has its variables and all works", _use(server, after))
        by_old = [name for name in os.listdir(loaders) if {str(old.pid), str(server.process.pid)} & set(name.split())]
        checks.none("neither the old gateway nor Jupyter, nor a child of theirs, has loaded new code", by_old)

        output = server.start_kernel().run("print(6 * 7)")
        new = [gateway for gateway in world.gateways() if gateway != old]
        is_new = any(name.startswith(f"{gateway.pid} ") for gateway in new for name in os.listdir(loaders))
        checks.that("a new kernel runs, on a gateway with the new code", output == "42" and is_new, (output, new))
        listed = world.run(python, "-c", "from sandbox_kernel import Sandbox; print(len(Sandbox.list()))").stdout
        checks.that("the new release lists the sandboxes of both", listed == "3\n", listed)
        leaks.remember_ids()
        server.stop()
        checks.none("nothing is left", leaks.after_stop())


def _use(server: Server, kernel: Socket) -> list[str]:
    wrong = []
    for code, expected in _FIRST_USES.items():
        shown = [
            message["content"]
            for message in kernel.until_state("idle", kernel.send(code.format(kernel.id)))
            if message["header"]["msg_type"] in ("stream", "display_data", "execute_result", "error")
        ]
        if expected.format(kernel.id) not in str(shown):
            wrong.append(f"{code} showed {shown}")
    response = server.request("POST", f"{kernel.path}/restart")
    if not response.ok or kernel.run("print('kept' in dir())") != "False":
        wrong.append(f"a restart gave {response.text}")
    return wrong


def _environment(world: World) -> Path:
    """Create a virtual environment, and return its Python. It uses this one's packages, so nothing is downloaded."""
    folder = world.home / "environment"
    world.run(sys.executable, "-m", "venv", "--without-pip", folder)
    (own,) = folder.glob("lib/python*/site-packages")
    # An editable install of the package there is not seen, since only this folder's own .pth files are run.
    (own / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin/python"


def _wheel(folder: Path, version: str, appended: str) -> Path:
    """Build a wheel of this checkout, with `appended` added to each module."""
    name = f"sandbox_kernel-{version}"
    installed = metadata.distribution("sandbox-kernel")
    files = {
        f"{name}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: sandbox-kernel\nVersion: {version}\n",
        f"{name}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{name}.dist-info/entry_points.txt": installed.read_text("entry_points.txt") or "",
        **{f"{name}.data/data/{place}": (_DATA / source).read_text() for place, source in _SHARED.items()},
    }
    for top in (Path(package.__path__[0]) for package in (sandbox_kernel, jupyter_ext)):
        files |= {str(path.relative_to(top.parent)): path.read_text() + appended for path in top.rglob("*.py")}
    files[f"{name}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{name}.dist-info/RECORD"))
    wheel = folder / f"{name}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return wheel
