"""Finding what to kill, among this run's own processes."""

import contextlib
from collections.abc import Iterator

import psutil

from sandbox_kernel.planning.agent_bundle import READY

from .traces import descendants, is_boxed


def kernels() -> list[psutil.Process]:
    return [process for process, line, boxed in _processes() if boxed and "ipykernel_launcher" in line]


def agents() -> list[psutil.Process]:
    return [process for process, line, boxed in _processes() if boxed and READY.decode().strip() in line]


def bubblewraps() -> list[psutil.Process]:
    return [process for process, line, boxed in _processes() if not boxed and "bwrap --args" in line]


def unsandboxed() -> list[str]:
    """Kernels and agents that share this process's namespace. bubblewrap has the agent's words among its own."""
    return [
        f"process {process.pid}: {line[:100]!r}"
        for process, line, boxed in _processes()
        if not boxed and "python" in line.partition(" ")[0]
        if "ipykernel_launcher" in line or READY.decode().strip() in line
    ]


def _processes() -> Iterator[tuple[psutil.Process, str, bool]]:
    for process, line in descendants().items():
        with contextlib.suppress(OSError):
            yield process, line, is_boxed(process)
