"""Does what the gateway asks, before any of the guest's code is in the pod: `DOOR`. Each way, a line is one message."""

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
_speaking = threading.Lock()


def prepare_folders(top: str, remove: list[str], make: list[str]) -> None:
    """An earlier box may be running in some of them, so no link is followed."""
    for name in remove:
        _remove(top, name)
    for path in make:
        at = os.open(top, _FOLDER)
        try:
            for depth, name in enumerate(path.split("/")):
                is_new = False
                try:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, dir_fd=at)
                        is_new = True
                    above, at = at, os.open(name, _FOLDER, dir_fd=at)
                except OSError:
                    if depth:  # the guest has put something else there, or locked it
                        break
                    raise
                os.close(above)
                if is_new:
                    os.fchmod(at, 0o755)
        finally:
            os.close(at)


def _remove(top: str, name: str) -> None:
    """No box has it any more. Each folder's own folders are moved up before it goes, so any depth will do."""
    waiting = [f"{top}/{name}"] if os.path.lexists(f"{top}/{name}") else []
    waiting += [f"{top}/{other}" for other in os.listdir(top) if other.startswith(".going-")]
    while waiting:
        os.chmod(folder := waiting.pop(), 0o700)
        for entry in os.listdir(folder):
            if stat.S_ISDIR(os.lstat(path := f"{folder}/{entry}").st_mode):
                os.chmod(path, 0o700)
                waiting.append(f"{top}/.going-{os.urandom(8).hex()}")
                os.rename(path, waiting[-1])
            else:
                os.unlink(path)
        os.rmdir(folder)


def listen(port: int) -> None:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    listener = socket.create_server(("", port), family=family, backlog=1024, dualstack_ipv6=both)

    def serve() -> None:
        while True:
            with contextlib.suppress(OSError):
                listener.accept()[0].close()

    threading.Thread(target=serve, daemon=True).start()


def reach(address: str, port: int, patience: float) -> bool:
    """Whether any of a few connections is accepted. A failure that is this process's own is an error, not a no."""
    with contextlib.ExitStack() as stack:
        tries = []
        for _ in range(_TRIES):
            tries.append(stack.enter_context(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)))
            tries[-1].setblocking(False)
            if (code := tries[-1].connect_ex((address, port))) in (errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN):
                raise OSError(code, os.strerror(code))
            until = time.monotonic() + patience / _TRIES
            while True:
                is_last = time.monotonic() > until
                if any(map(_is_connected, tries)):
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
    """Every interface but loopback."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:

        def flags(name: bytes) -> int:
            return int(_INTERFACE.unpack(fcntl.ioctl(control, _GET_FLAGS, _INTERFACE.pack(name, 0)))[1])

        for name in (name.encode() for _, name in socket.if_nameindex() if name != "lo"):
            fcntl.ioctl(control, _SET_FLAGS, _INTERFACE.pack(name, flags(name) & ~_UP))
            if flags(name) & _UP:
                raise OSError(f"{name.decode()} stays up")


def _say(message: dict[str, Any]) -> None:
    with _speaking:
        print(json.dumps(message), file=sys.stderr, flush=True)


def _answer(number: int, name: str, arguments: list[Any]) -> None:
    work: Any = {"folders": prepare_folders, "listen": listen, "reach": reach, "take_down": take_down}[name]
    try:
        _say({"number": number, "result": work(*arguments)})
    except Exception as error:
        _say({"number": number, "error": str(error) or repr(error)})


def main(door: str) -> None:
    first = socket.socket(socket.AF_UNIX)
    while first.connect_ex("\0" + door):
        time.sleep(0.01)
    _say({})
    for number, name, arguments in map(json.loads, sys.stdin.buffer):
        if name == "finish":
            first.send(b"!")
            first.recv(1)
            break
        threading.Thread(target=_answer, args=(number, name, arguments), daemon=True).start()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
