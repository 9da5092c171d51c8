"""On Windows itself nothing can start, and everything says to use WSL 2. It is played by a Python on Linux."""

import sys

import pytest

pytestmark = pytest.mark.slow

# What is not ours is loaded first, since it would look for the real thing.
AS_WINDOWS = """\
import asyncio, os, runpy, signal, socket, sys
import click, jupyter_client, psutil
{before}
sys.modules.update(dict.fromkeys("fcntl pwd grp resource termios tty pty".split()))
for name in "O_DIRECTORY O_NOFOLLOW O_PATH fork uname geteuid getegid".split():
    delattr(os, name)
del signal.SIGKILL, signal.SIGHUP, signal.SIGWINCH, asyncio.SelectorEventLoop.add_signal_handler
asyncio.SelectorEventLoop.add_signal_handler = asyncio.AbstractEventLoop.add_signal_handler

class Sys:
    platform = "win32"

    def __getattr__(self, name):
        return getattr(sys, name)

{switch}
"""
EVERYWHERE = AS_WINDOWS.format(before="import IPython.core.interactiveshell", switch="sys.platform = 'win32'")


@pytest.mark.parametrize(
    "code",
    [
        "from sandbox_kernel.cli import main; sys.argv[1:] = ['kernelspec', 'add']; main()",
        "sys.argv[1:] = ['-f', 'x']; runpy.run_module('sandbox_kernel.launcher', run_name='__main__')",
        "from sandbox_kernel import Sandbox; Sandbox.create()",
    ],
    ids=["cli", "launcher", "sdk"],
)
def test_each_way_in_says_to_use_wsl(world, code):
    said = world.run(sys.executable, "-c", f"{EVERYWHERE}\n{code}", status=1).stderr
    assert ("WSL 2" in said.splitlines()[-1], "Traceback" in said) == (True, "Sandbox.create" in code)
    assert not world.gateways()


def test_jupyter_starts_and_a_sandboxed_kernel_says_it_too(world, monkeypatch):
    """Jupyter's own code must go on taking the system for Linux."""
    switch = "import sandbox_kernel.errors; sandbox_kernel.errors.sys = Sys()"
    script = AS_WINDOWS.format(before="from jupyter_server.serverapp import main", switch=switch)
    (world.root / "windows_server.py").write_text(f"{script}\nmain()")
    monkeypatch.setenv("PYTHONPATH", str(world.root))
    server = world.server("--ServerApp.jpserver_extensions=jupyterlab=False", app="windows_server")
    assert "sandbox-kernel is off" in server.log.read_text()
    assert server.request("GET", "api/contents").ok
    assert "WSL 2" in server.open_session().text
    assert not world.gateways()
