"""Runs the gateway's calls in a pod before any guest code is there. Usage: `setup_server.py SOCKET_NAME`.

Each line of stdin is a call, [number, function, arguments]. Each line of stderr is a reply.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import socket
import stat
import struct
import sys
import threading
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 1
_INTERFACE = struct.Struct("16sH22x")
_TRIES = 3
_output_lock = threading.Lock()


def prepare_folders(top: str, remove: list[str], make: list[str]) -> None:
    """Remove and create folders below `top`. An earlier box may still use some, so no symlink is followed."""
    for name in remove:
        _remove(top, name)
    for path in make:
        parent = os.open(top, _FOLDER)
        try:
            for depth, name in enumerate(path.split("/")):
                is_new = False
                try:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, dir_fd=parent)
                        is_new = True
                    above, parent = parent, os.open(name, _FOLDER, dir_fd=parent)
                except OSError:
                    if depth:  # the guest has put something else there, or locked it
                        break
                    raise
                os.close(above)
                if is_new:
                    os.fchmod(parent, 0o755)
        finally:
            os.close(parent)


def _remove(top: str, name: str) -> None:
    """Remove a folder that no box uses, and what an interrupted removal left.

    Subfolders are first moved up to `top`, so that a tree of any depth can be removed.
    """
    pending = [f"{top}/{name}"] if os.path.lexists(f"{top}/{name}") else []
    pending += [f"{top}/{other}" for other in os.listdir(top) if other.startswith(".going-")]
    while pending:
        folder = pending.pop()
        os.chmod(folder, 0o700)
        for entry in os.listdir(folder):
            path = f"{folder}/{entry}"
            if stat.S_ISDIR(os.lstat(path).st_mode):
                os.chmod(path, 0o700)
                pending.append(f"{top}/.going-{os.urandom(8).hex()}")
                os.rename(path, pending[-1])
            else:
                os.unlink(path)
        os.rmdir(folder)


def listen(port: int) -> None:
    """Accept and close connections on a port, in the background."""
    is_dual_stack = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack else socket.AF_INET
    listener = socket.create_server(("", port), family=family, backlog=1024, dualstack_ipv6=is_dual_stack)

    def serve() -> None:
        while True:
            with contextlib.suppress(OSError):
                listener.accept()[0].close()

    threading.Thread(target=serve, daemon=True).start()


def reach(address: str, port: int, timeout: float) -> bool:
    """Return True if any of a few connections is accepted. A lack of resources here is an error, not a False."""
    with contextlib.ExitStack() as stack:
        attempts = []
        for _ in range(_TRIES):
            attempt = stack.enter_context(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
            attempts.append(attempt)
            attempt.setblocking(False)
            code = attempt.connect_ex((address, port))
            if code in (errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN):
                raise OSError(code, os.strerror(code))
            deadline = time.monotonic() + timeout / _TRIES
            while True:
                is_last = time.monotonic() > deadline
                if any(map(_is_connected, attempts)):
                    return True
                if is_last:
                    break
                time.sleep(0.005)
    return False


def _is_connected(connection: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        return bool(connection.getpeername())
    return False


def take_down() -> None:
    """Take down every network interface except loopback."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:

        def flags(name: bytes) -> int:
            return int(_INTERFACE.unpack(fcntl.ioctl(control, _GET_FLAGS, _INTERFACE.pack(name, 0)))[1])

        for name in (name.encode() for _, name in socket.if_nameindex() if name != "lo"):
            fcntl.ioctl(control, _SET_FLAGS, _INTERFACE.pack(name, flags(name) & ~_UP))
            if flags(name) & _UP:
                raise OSError(f"{name.decode()} stays up")


def _send(message: dict[str, Any]) -> None:
    with _output_lock:
        print(json.dumps(message), file=sys.stderr, flush=True)


def _handle_call(number: int, name: str, arguments: list[Any]) -> None:
    function: Any = {"prepare_folders": prepare_folders, "listen": listen, "reach": reach, "take_down": take_down}[name]
    try:
        _send({"number": number, "result": function(*arguments)})
    except Exception as error:
        _send({"number": number, "error": str(error) or repr(error)})


def main(socket_name: str) -> None:
    init = socket.socket(socket.AF_UNIX)
    while init.connect_ex("\0" + socket_name):
        time.sleep(0.01)
    _send({})
    for number, name, arguments in map(json.loads, sys.stdin.buffer):
        if name == "finish":
            init.send(b"!")
            init.recv(1)
            break
        threading.Thread(target=_handle_call, args=(number, name, arguments), daemon=True).start()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
