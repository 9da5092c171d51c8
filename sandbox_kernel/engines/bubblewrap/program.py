"""Finding the bubblewrap program, learning what it supports, and running it."""

import contextlib
import functools
import logging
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

log = logging.getLogger(__name__)

INSTALL_HINT = "Install bubblewrap 0.4 or newer, for example with `sudo apt install bubblewrap`."
_programs_opening_low_ports: set[str] = set()


@dataclass(frozen=True)
class Installation:
    """The bubblewrap to run, and what it supports."""

    program: str
    options: frozenset[str]
    seccomp_filter: bytes
    opens_low_ports: bool


def find_program(path: str) -> str | None:
    """Find bubblewrap on `path`. Where AppArmor allows only the system's, prefer that to conda's."""
    program = shutil.which("bwrap", path=path)
    is_from_conda = program and os.path.isdir(f"{os.path.dirname(program)}/../conda-meta")
    return SYSTEM_PROGRAM if is_from_conda and is_restricted() and shutil.which(SYSTEM_PROGRAM) else program


def inspect_installation(path: str) -> Installation:
    """Find bubblewrap on `path` and probe it. Raise EngineUnavailable if it or libseccomp is missing. This blocks."""
    program = find_program(path)
    missing = [] if seccomp.is_installed() else ["libseccomp"]
    if program is None:
        commands = repair_commands(path, ["bubblewrap", *missing], bool(find_container()))
        raise EngineRepairable("bubblewrap is not installed.", INSTALL_HINT, commands)
    if missing:
        raise EngineRepairable(
            "bubblewrap's system call filter needs libseccomp, which is not installed.",
            "Install libseccomp2 (Debian, Ubuntu) or libseccomp (Fedora, Arch).",
            repair_commands(path, missing, bool(find_container())),
        )
    options = _supported_options(program, os.stat(program).st_mtime_ns)
    return Installation(program, options, seccomp.build_filter(), "--file" in options and _opens_low_ports(program))


def _opens_low_ports(program: str) -> bool:
    """Try whether bubblewrap can open a box's low ports by itself. Only a success is cached.

    That avoids a helper, which AppArmor may refuse. It must be tried first, because a failure would end a real box.
    """
    if program not in _programs_opening_low_ports:
        isolation = ["--unshare-user", "--unshare-net", "--unshare-pid", "--ro-bind", "/", "/", "--proc", "/proc"]
        command = [program, *isolation, "--file", "0", FIRST_FREE_PORT, "/bin/true"]
        # If bubblewrap cannot run at all, the start of a box gives a better explanation.
        with (
            contextlib.suppress(EngineUnavailable),
            open(file_holding(b"0")) as zero_file,
            spawn(command, zero_file.fileno(), []) as trial,
        ):
            with contextlib.suppress(subprocess.TimeoutExpired):
                if trial.wait(10) == 0:
                    _programs_opening_low_ports.add(program)
            trial.kill()
        log.debug("%s opens low ports by itself: %s", program, program in _programs_opening_low_ports)
    return program in _programs_opening_low_ports


def spawn(command: list[str], stream: int, pass_fds: list[int]) -> subprocess.Popen[bytes]:
    """Run bubblewrap as the guest's user, with `stream` as its stdin and stdout.

    For a box, call this on the main thread: --die-with-parent fires when the spawning thread ends.
    """
    with contextlib.ExitStack() as stack:
        popen_options: dict[str, Any] = {"start_new_session": True}
        if uid_mapping.is_real_root():
            # The guest's uid may be unable to reach the program by its path, as under /root.
            program = os.open(command[0], os.O_PATH)
            stack.callback(os.close, program)
            pass_fds = [*pass_fds, program]
            uid, gid = uid_mapping.guest_ids()
            popen_options |= {"user": uid, "group": gid, "extra_groups": [], "executable": f"/proc/self/fd/{program}"}
        try:
            return subprocess.Popen(
                command, stdin=stream, stdout=stream, stderr=subprocess.PIPE, pass_fds=pass_fds, env={}, **popen_options
            )
        except OSError as error:
            raise EngineUnavailable(f"Could not run {command[0]}: {error.strerror}.", INSTALL_HINT) from error


@functools.cache
def _supported_options(program: str, _modified: int) -> frozenset[str]:
    """Read the options from `--help`. The modification time is only a part of the cache's key."""
    try:
        usage = subprocess.run([program, "--help"], capture_output=True, timeout=10, env={}).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise EngineUnavailable(f"Could not run {program}: {error}.", INSTALL_HINT) from error
    return frozenset(re.findall(r"--[a-z-]+", usage.decode(errors="replace")))


def file_holding(content: bytes) -> int:
    """Return a descriptor of a new in-memory file with this content."""
    descriptor = syscalls.memory_file()
    os.pwrite(descriptor, content, 0)
    return descriptor
