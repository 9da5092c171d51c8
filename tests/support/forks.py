"""Start the CLI, gateways and Jupyter servers as forks of a process that has already imported them.

Imports take most of a short process's time, and the tests start thousands of such processes. Each fork still has its
own arguments, environment, folder, output and exit status, and `/proc` shows them. A command that a fork could not
imitate exactly gets a new Python. So does every command under `--no-forks`, or in a test that uses `no_forks`.

Run as a script, this module is a fork server: `forks.py PROGRAM FOLDER PADDING`, with its listening socket as stdin.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import shutil
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path
from typing import NamedTuple

CLI = str(Path(sys.executable).with_name("jupyter-sandbox"))
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "TZ")
"""Prefixes of the environment variables that Python reads only as it starts."""
_PADDING = "-" * 16384
"""Room in a fork server's arguments and environment. Each fork overwrites both with its own."""
_CMDLINE_FIELD = 48
_ENVIRON_FIELD = 50
"""The fields of /proc/PID/stat that hold the start of these memory areas. The next field holds the end."""
SERVER_VARIABLES = {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
"""Jupyter's SIGTERM handler logs before it stops the server. That raises if it interrupts a buffered write."""


class _Program(NamedTuple):
    prefix: list[str]
    """How its command line begins."""
    module: str
    """What it always imports before it reads any setting."""
    start_variables: dict[str, str]


def _programs():
    kept = {name: os.environ[name] for name in ("LANG", "LD_LIBRARY_PATH") if name in os.environ}
    python = [sys.executable, "-P", "-m"]
    of_gateway = {**kept, "LANG": "C.UTF-8", "PYTHONNOUSERSITE": "1"}
    of_server = {**kept, **SERVER_VARIABLES}
    return {
        "cli": _Program([CLI], "sandbox_kernel.cli", kept),
        "gateway": _Program([*python, "sandbox_kernel.gateway"], "sandbox_kernel.gateway.daemon", of_gateway),
        "server": _Program([*python, "jupyter_server"], "jupyter_server.serverapp", of_server),
    }


_PROGRAMS = _programs()
_in_use = [None]
"""A stack whose top is the `ForkServers` that `popen` uses, or None."""


def popen(args, **options):
    """Start a process as `subprocess.Popen` does. It takes `env`, `cwd`, and open files for the standard streams."""
    servers = _in_use[-1]
    name = _find_program(args, options["env"])
    if servers and name:
        return ForkedProcess(servers.connect(name), list(map(str, args)), **options)
    return subprocess.Popen(args, **options)


def run_cli(arguments, cwd, timeout):
    """Run `jupyter-sandbox` with no input, and return what `subprocess.run` would."""
    program = shutil.which("jupyter-sandbox")
    with open(os.devnull) as stdin, tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = popen([program, *arguments], env=dict(os.environ), cwd=cwd, stdin=stdin, stdout=stdout, stderr=stderr)
        try:
            process.wait(timeout)
        finally:
            process.kill()
            process.wait()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout.read(), stderr.read())


def _find_program(args, env):
    """Return the name of the program whose fork would behave just as this command does, if there is one."""
    if site.ENABLE_USER_SITE:  # Python then looks in the home folder as it starts
        return None
    if max(len(json.dumps(env)), len(json.dumps(list(map(str, args))))) > len(_PADDING):
        return None
    start_variables = {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}
    for name, program in _PROGRAMS.items():
        if args[: len(program.prefix)] == program.prefix and start_variables == program.start_variables:
            return name
    return None


@contextlib.contextmanager
def using(servers):
    """Have `popen` and the product's client fork from these servers. With None, they start new Pythons."""
    from sandbox_kernel.client import gateways

    previous = gateways.subprocess
    _in_use.append(servers)
    gateways.subprocess = types.SimpleNamespace(**{**vars(subprocess), "Popen": popen})
    try:
        yield
    finally:
        _in_use.pop()
        gateways.subprocess = previous


class _RunningServers:
    """Fork servers that listen in a folder."""

    def __init__(self, folder):
        self.folder = folder

    def connect(self, name):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(f"{self.folder}/{name}")
        return connection


class ForkServers(_RunningServers, contextlib.ExitStack):
    """One fork server for each program. Each starts when it is first needed, and ends when this is closed."""

    def __init__(self):
        contextlib.ExitStack.__init__(self)
        super().__init__(self.enter_context(tempfile.TemporaryDirectory(prefix="forks-")))
        self._lock = threading.Lock()

    def connect(self, name):
        with self._lock:
            for needed in (name, "gateway"):  # a fork of any of them may start a gateway
                if not os.path.exists(f"{self.folder}/{needed}"):
                    self._start(needed)
        return super().connect(name)

    def _start(self, name):
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{self.folder}/{name}")
            listener.listen(128)
            env = {**_PROGRAMS[name].start_variables, "HOME": self.folder, "PADDING": _PADDING}
            command = [sys.executable, "-P", __file__, name, self.folder, _PADDING]
            # Nothing is written to this pipe. The server ends when it closes, even if the tests are killed.
            process = subprocess.Popen(command, env=env, cwd="/", stdin=listener, stdout=subprocess.PIPE)
        self.enter_context(process)


class ForkedProcess:
    """A fork, with the part of `subprocess.Popen`'s interface that the tests and the product's client use."""

    def __init__(self, connection, args, *, env, cwd, stdin, stdout, stderr, start_new_session=False):
        self.args = args
        self.returncode = None
        umask = int(Path("/proc/self/status").read_text().partition("Umask:")[2].split()[0], 8)
        request = {"args": args, "env": env, "cwd": str(cwd), "umask": umask, "is_new_session": start_new_session}
        with connection:
            streams = [stream if isinstance(stream, int) else stream.fileno() for stream in (stdin, stdout, stderr)]
            socket.send_fds(connection, [b"."], streams)
            connection.sendall(json.dumps(request).encode() + b"\n")
            self._replies = connection.makefile("rb", buffering=0)
        self.pid = int(self._replies.readline())

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._replies, select.POLLIN)
            if not poller.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._replies:
                self.returncode = int(self._replies.readline())
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve():
    """Fork for each request until the tests hang up. Return only in a fork, with its command line."""
    listener = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    poller.register(sys.stdout, select.POLLERR)
    while poller.poll() == [(listener.fileno(), select.POLLIN)]:
        with listener.accept()[0] as caller:
            if not os.fork():
                listener.close()
                return _fork_and_report(caller)
    os._exit(0)


def _fork_and_report(caller):
    """Fork once more. The parent reports the child's pid and exit status, and the child returns its command line."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for target, descriptor in enumerate(socket.recv_fds(caller, 1, 3)[1]):
        os.dup2(descriptor, target)
        os.close(descriptor)
    with caller.makefile("rb") as lines:
        request = json.loads(lines.readline())
    if child := os.fork():
        os.closerange(0, 3)
        with contextlib.suppress(OSError):
            caller.sendall(b"%d\n" % child)
            caller.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        os._exit(0)
    os.environ.clear()
    os.environ.update(request["env"])
    _show_in_proc(_ENVIRON_FIELD, [f"{name}={value}" for name, value in os.environ.items()])
    _show_in_proc(_CMDLINE_FIELD, request["args"])
    if request["is_new_session"]:
        os.setsid()
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    return request["args"]


def _show_in_proc(field, words):
    """Overwrite the memory from which /proc shows this process's command line or environment."""
    from_third_field = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    start, end = map(int, from_third_field[field - 3 : field - 1])
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        memory.seek(start)
        memory.write(b"\0".join(map(os.fsencode, words)).ljust(end - start, b"\0"))


def _main(name, folder):
    program = _PROGRAMS[name]
    importlib.import_module(program.module)
    with contextlib.nullcontext() if name == "gateway" else using(_RunningServers(folder)):
        assert threading.active_count() == 1, "a fork would lack the other threads"
        gc.collect()
        gc.freeze()
        args = _serve()
        sys.argv = args[len(program.prefix) - 1 :]
        if name == "cli":
            runpy.run_path(CLI, run_name="__main__")
        else:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main(*sys.argv[1:3])
