"""Finding bubblewrap, learning what this one can do, and starting it."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from typing import Any

from ..base import EngineRepairable, EngineUnavailable
from ..linux import seccomp, syscalls, uid_mapping
from .arguments import FIRST_FREE_PORT
from .diagnosis import SYSTEM_PROGRAM, find_container, is_restricted, repair_commands

INSTALL = "Install bubblewrap 0.4 or newer, for example with `sudo apt install bubblewrap`."
_NO_LIBSECCOMP = "bubblewrap's system call filter needs libseccomp, which is not installed."
_opening_low_ports: set[str] = set()


@dataclass(frozen=True)
class Tools:
    program: str
    options: frozenset[str]
    call_filter: bytes
    opens_low_ports: bool


def find_program(path: str) -> str | None:
    """Where AppArmor allows only the system's, one from conda must not come before it."""
    program = shutil.which("bwrap", path=path)
    is_condas = program and os.path.isdir(f"{os.path.dirname(program)}/../conda-meta")
    return SYSTEM_PROGRAM if is_condas and is_restricted() and shutil.which(SYSTEM_PROGRAM) else program


def find_tools(path: str) -> Tools:
    """Blocks."""
    program = find_program(path)
    has = {"bubblewrap": program is not None, "libseccomp": seccomp.is_installed()}
    if missing := [name for name in has if not has[name]]:
        message = "bubblewrap is not installed." if program is None else _NO_LIBSECCOMP
        hint = INSTALL if program is None else "Install libseccomp2 (Debian, Ubuntu) or libseccomp (Fedora, Arch)."
        raise EngineRepairable(message, hint, repair_commands(path, missing, bool(find_container())))
    assert program is not None
    options = _options(program, os.stat(program).st_mtime_ns)
    return Tools(program, options, seccomp.program(), "--file" in options and _opens_low_ports(program))


def _opens_low_ports(program: str) -> bool:
    """By itself, which spares a helper that AppArmor may refuse. Where it cannot, being asked to would end the box."""
    if program not in _opening_low_ports:
        apart = ["--unshare-user", "--unshare-net", "--unshare-pid", "--ro-bind", "/", "/", "--proc", "/proc"]
        command = [program, *apart, "--file", "0", FIRST_FREE_PORT, "/bin/true"]
        # Whatever keeps this from running, a box's own start explains better.
        with (
            contextlib.suppress(EngineUnavailable),
            open(file_holding(b"0")) as zero,
            spawn(command, zero.fileno(), []) as trial,
        ):
            with contextlib.suppress(subprocess.TimeoutExpired):
                if trial.wait(10) == 0:
                    _opening_low_ports.add(program)
            trial.kill()
    return program in _opening_low_ports


def spawn(command: list[str], stream: int, passed: list[int]) -> subprocess.Popen[bytes]:
    """For a box, call it on the main thread: --die-with-parent fires when the spawning thread ends."""
    with contextlib.ExitStack() as stack:
        extra: dict[str, Any] = {"start_new_session": True}
        if uid_mapping.is_real_root():
            # The guest's uid may have no way to the program by its path, as under /root.
            program = os.open(command[0], os.O_PATH)
            stack.callback(os.close, program)
            passed = [*passed, program]
            uid, gid = uid_mapping.guest_ids()
            extra |= {"user": uid, "group": gid, "extra_groups": [], "executable": f"/proc/self/fd/{program}"}
        try:
            return subprocess.Popen(
                command, stdin=stream, stdout=stream, stderr=subprocess.PIPE, pass_fds=passed, env={}, **extra
            )
        except OSError as error:
            raise EngineUnavailable(f"Could not run {command[0]}: {error.strerror}.", INSTALL) from error


@functools.cache
def _options(program: str, _modified: int) -> frozenset[str]:
    try:
        usage = subprocess.run([program, "--help"], capture_output=True, timeout=10, env={}).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise EngineUnavailable(f"Could not run {program}: {error}.", INSTALL) from error
    return frozenset(re.findall(r"--[a-z-]+", usage.decode(errors="replace")))


def file_holding(content: bytes) -> int:
    descriptor = syscalls.memory_file()
    os.pwrite(descriptor, content, 0)
    return descriptor
