"""Run as a script, on the host, to add mounts to a running box. NAMESPACE is a descriptor of its mount namespace.

mounter.py NAMESPACE cover PLAN   PLAN is JSON: a list of [target, inode, how, source].
mounter.py NAMESPACE attach       Says "ready" on its input, a socket, and waits there for what `_attach` takes.

Once it has joined the box, every path is the guest's, so all imports come first and no link is followed.
"""

import _socket
import ctypes
import fcntl
import json
import os
import stat
import struct
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container
    from typing import Any

_NS_GET_USERNS, _NEW_MOUNT_NAMESPACE = 0xB701, 0x20000
_OPEN_TREE, _MOVE_MOUNT, _FSOPEN, _FSCONFIG, _FSMOUNT, _MOUNT_SETATTR = 428, 429, 430, 431, 432, 442
_AT_EMPTY_PATH, _AT_RECURSIVE = 0x1000, 0x8000
_CLONE, _SET_STRING, _CREATE, _BOTH_PATHS_EMPTY = 1, 1, 6, 0x44
_READ_ONLY, _NO_SUID_OR_DEVICES, _IDMAP = 1, 6, 0x100000
_PRIVATE, _SLAVE = 1 << 18, 1 << 19
_MOST_DESCRIPTORS = 253
_DETACH_WITHOUT_FOLLOWING = 0xA

_libc = ctypes.CDLL(None, use_errno=True)
_is_root = os.geteuid() == 0


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _call(*arguments: int | bytes) -> int:
    return _checked(_libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))


def _clone(source: int) -> int:
    return _call(_OPEN_TREE, source, b"", _CLONE | _AT_EMPTY_PATH | _AT_RECURSIVE)


def _set(tree: int, flags: int, clear: int = 0, propagation: int = 0, owners: int = 0, deep: bool = True) -> None:
    attributes = struct.pack("4Q", flags, clear, propagation, owners)
    _call(_MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH | _AT_RECURSIVE * deep, attributes, len(attributes))


def _move(tree: int, place: int) -> None:
    _call(_MOVE_MOUNT, tree, b"", place, b"", _BOTH_PATHS_EMPTY)


def _tmpfs() -> int:
    context = _call(_FSOPEN, b"tmpfs", 0)
    _call(_FSCONFIG, context, _SET_STRING, b"mode", b"755", 0)
    _call(_FSCONFIG, context, _CREATE, 0, 0, 0)
    return _call(_FSMOUNT, context, 0, _NO_SUID_OR_DEVICES)


def _reach(path: str, top: int | None = None, ours: "Container[int]" = (), is_folder: bool = True) -> int:
    """What is missing is made, but only on the devices that are `ours`."""
    descriptor = os.open("/", os.O_PATH) if top is None else os.dup(top)
    names = path.split("/")[1:]
    for depth, name in enumerate(names, 1):
        try:
            inner = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=descriptor)
        except FileNotFoundError:
            if os.fstat(descriptor).st_dev not in ours:
                raise
            if is_folder or depth < len(names):
                os.mkdir(name, 0o755, dir_fd=descriptor)
            else:
                os.close(os.open(name, os.O_CREAT | os.O_EXCL, 0o444, dir_fd=descriptor))
            inner = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=descriptor)
        os.close(descriptor)
        descriptor = inner
    return descriptor


def _cover(target: str, inode: int, how: str) -> None:
    place = _reach(target)
    if os.fstat(place).st_ino != inode:
        sys.exit("it has changed again")
    tree = _tmpfs() if how == "empty folder" else _clone(_reach("/dev/null") if how == "empty file" else place)
    _set(tree, _READ_ONLY)
    _move(tree, place)


def _cover_with(tree: int, target: str) -> None:
    place = _reach(target)
    if not stat.S_ISREG(os.fstat(place).st_mode):
        sys.exit("it has changed again")
    _set(tree, _READ_ONLY | _NO_SUID_OR_DEVICES)
    _move(tree, place)


def _tree(item: "dict[str, Any]", owners: list[int]) -> int:
    """A descriptor from another mount namespace cannot be cloned, so the source is found again, and checked."""
    found = os.fstat(opened := _reach(item["source"]))
    if [found.st_dev, found.st_ino] != item["inode"]:
        sys.exit("it has been replaced")
    mapping = 0 if item["owners"] is None else owners[item["owners"]]
    flags = _NO_SUID_OR_DEVICES | _READ_ONLY * (not item["writable"]) | _IDMAP * bool(mapping)
    _set(tree := _clone(opened), flags, owners=mapping)
    os.close(opened)
    return tree


def _assemble(items: "list[dict[str, Any]]", owners: list[int]) -> int:
    """Put the mounts together in a namespace of our own. Returns the folder that stands for the box's root."""
    trees = [_tree(item, owners) if item["source"] else -1 for item in items]
    _move(stage := _tmpfs(), _reach("/proc"))
    ours, masks = {os.fstat(stage).st_dev}, []
    root, empty = _reach("/root", stage, ours), _reach("/empty", stage, ours, is_folder=False)
    for item, tree in zip(items, trees, strict=True):
        place = _reach(item["target"], root, ours, item["is_folder"])
        if not item["source"]:
            masks.append(tree := _tmpfs() if item["is_folder"] else _clone(empty))
            ours.add(os.fstat(tree).st_dev)
        _move(tree, place)
    for mask in masks:
        _set(mask, _READ_ONLY, deep=False)
    return root


def _attach(namespace: int, request: "dict[str, Any]", owners: list[int]) -> None:
    """Each of the `tops` arrives whole, so that a folder is never there without what protects its parts."""
    _leave_the_hosts_mounts()
    root = _assemble(request["items"], owners)
    trees = [(item, _clone(_reach(item["target"], root))) for item in request["tops"]]
    _checked(_libc.setns(namespace, 0))
    _libc.setfsgid(request["gid"])
    _libc.setfsuid(request["uid"])
    # The box's root is read-only. Mount points are made through a twin of it, which the guest never sees.
    _set(twin := _clone(_reach("")), 0, clear=_READ_ONLY, deep=False)
    ours = {os.stat(folder).st_dev for folder in ("/", "/tmp", "/dev/shm")}
    for item, _ in trees:
        _reach(item["target"], twin, ours, item["is_folder"])
    for item, tree in trees:
        # Nothing can be mounted over a mount of a file that the host has deleted, as an editor's save does.
        if not item["is_folder"] and not os.fstat(_reach(item["target"])).st_nlink:
            _checked(_libc.umount2(os.fsencode(item["target"]), _DETACH_WITHOUT_FOLLOWING))
        _move(tree, _reach(item["target"]))


def _leave_the_hosts_mounts() -> None:
    _checked(_libc.unshare(_NEW_MOUNT_NAMESPACE))
    _set(_reach(""), 0, propagation=_PRIVATE if _is_root else _SLAVE)


def _wait_to_attach(namespace: int) -> None:
    if not (child := os.fork()):  # a rehearsal, which shows whether this host allows any of it
        _attach(namespace, {"items": [], "tops": [], "uid": os.geteuid(), "gid": os.getegid()}, [])
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        sys.exit("it is not allowed")
    gateway = _socket.socket(fileno=0)
    gateway.send(b"ready")
    said, extra, _, _ = gateway.recvmsg(1 << 16, _socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS))
    while more := gateway.recv(1 << 16):
        said += more
    if said:
        _attach(namespace, json.loads(said), [owner for _, _, data in extra for owner in memoryview(data).cast("i")])
        gateway.send(b"done")


def main() -> None:
    namespace, job = int(sys.argv[1]), sys.argv[2]
    owner = fcntl.ioctl(namespace, _NS_GET_USERNS)
    if not _is_root and os.fstat(owner).st_ino != os.stat("/proc/self/ns/user").st_ino:
        _checked(_libc.setns(owner, 0))
    if job == "attach":
        _wait_to_attach(namespace)
        return
    plan = json.loads(sys.argv[3])
    if any(source for *_, source in plan):
        _leave_the_hosts_mounts()  # an ordinary user may clone only the mounts of a namespace of its own
    trees = [_clone(_reach(source)) if source else None for *_, source in plan]
    _checked(_libc.setns(namespace, 0))
    for (target, inode, how, _), tree in zip(plan, trees, strict=True):
        if tree is None:
            _cover(target, inode, how)
        else:
            _cover_with(tree, target)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        os.write(2, b"%d\n" % (error.errno or 0))  # no traceback: that would read source files
        os._exit(1)
    os._exit(0)
