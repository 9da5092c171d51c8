"""Running `jupyter sandbox` in a fork of a process that has already imported it.

Imports take most of a short command's time, and the tests run thousands of commands. Each command still has a process
of its own, with its own arguments, environment, folder, output and exit status.
"""

import contextlib
import gc
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

PROGRAM = str(Path(sys.executable).with_name("jupyter-sandbox"))
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "TZ")
"""Prefixes of the environment variables that Python reads only as it starts."""


class ForkServer(contextlib.ExitStack):
    """The process that forks. It starts at the first command, and ends when this is closed."""

    def __init__(self):
        super().__init__()
        self._env = {name: os.environ[name] for name in ("LANG", "LD_LIBRARY_PATH") if name in os.environ}
        self._socket = None
        self._lock = threading.Lock()

    def can_run(self):
        """Return False if a command that started afresh in the current environment might differ from a fork."""
        return _start_variables() == self._env and shutil.which("jupyter-sandbox") == PROGRAM

    def run(self, arguments, cwd, timeout):
        """Run a command with no input, and return what `subprocess.run` would."""
        umask = os.umask(0o022)
        os.umask(umask)
        request = {"arguments": arguments, "env": dict(os.environ), "cwd": str(cwd), "umask": umask, "timeout": timeout}
        ours, theirs = socket.socketpair()
        with ours, tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            with theirs, self._lock:
                socket.send_fds(self._connect(), [b"."], [theirs.fileno(), stdout.fileno(), stderr.fileno()])
            ours.sendall(json.dumps(request).encode() + b"\n")
            status = int(ours.recv(16))
            stdout.seek(0)
            stderr.seek(0)
            return subprocess.CompletedProcess([PROGRAM, *arguments], status, stdout.read(), stderr.read())

    def _connect(self):
        if not self._socket:
            self._socket, theirs = socket.socketpair()
            with theirs:
                pipes = {"stdin": theirs, "stdout": subprocess.DEVNULL}
                self.enter_context(subprocess.Popen([sys.executable, "-P", __file__], env=self._env, **pipes))
            self.enter_context(self._socket)
        return self._socket


def _start_variables():
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_START)}


def _fork_for_each_request():
    """Serve until the tests hang up. This returns only in a command's own process, which is then ready to run it."""
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if not os.fork():
            requests.close()
            return _fork_command(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
    sys.exit()


def _fork_command(caller, stdout, stderr):
    """Fork once more. The parent reports the exit status, and the child returns."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for descriptor, target in ((stdout, 1), (stderr, 2)):
        os.dup2(descriptor, target)
        os.close(descriptor)
    with open(caller, "rb") as lines:
        request = json.loads(lines.readline())
        if child := os.fork():
            os.write(caller, b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            os._exit(0)
    os.environ.clear()
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    signal.alarm(request["timeout"])
    sys.argv = [PROGRAM, *request["arguments"]]


if __name__ == "__main__":
    from sandbox_kernel.cli import main

    gc.freeze()
    _fork_for_each_request()
    main()
