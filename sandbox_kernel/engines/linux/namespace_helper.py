"""A script that runs on the host and changes the mounts or the network settings of a running box.

NAMESPACE is an open descriptor of the box's mount namespace, or for `low-ports` of its network namespace.

- `namespace_helper.py NAMESPACE low-ports` lets the box's processes, and no others, listen on ports below 1024.
- `namespace_helper.py NAMESPACE overmount PLAN`, where PLAN is a JSON list of [target, inode, how, source].
- `namespace_helper.py NAMESPACE hot-mount`, where stdin is a socket. The script sends "ready", reads one request for
  `_hot_mount`, and sends "done".

Once the script has joined the box, the guest controls every path. So all imports come first, and no symlink is ever
followed.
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
_MAX_DESCRIPTORS = 253
_DETACH_WITHOUT_FOLLOWING = 0xA

_libc = ctypes.CDLL(None, use_errno=True)
_is_root = os.geteuid() == 0


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _syscall(*arguments: int | bytes) -> int:
    return _checked(_libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))


def _clone(source: int) -> int:
    return _syscall(_OPEN_TREE, source, b"", _CLONE | _AT_EMPTY_PATH | _AT_RECURSIVE)


def _set_attributes(
    tree: int, flags: int, clear: int = 0, propagation: int = 0, user_namespace: int = 0, recursive: bool = True
) -> None:
    attributes = struct.pack("4Q", flags, clear, propagation, user_namespace)
    scope = _AT_RECURSIVE if recursive else 0
    _syscall(_MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH | scope, attributes, len(attributes))


def _move(tree: int, mount_point: int) -> None:
    _syscall(_MOVE_MOUNT, tree, b"", mount_point, b"", _BOTH_PATHS_EMPTY)


def _tmpfs() -> int:
    context = _syscall(_FSOPEN, b"tmpfs", 0)
    _syscall(_FSCONFIG, context, _SET_STRING, b"mode", b"755", 0)
    _syscall(_FSCONFIG, context, _CREATE, 0, 0, 0)
    return _syscall(_FSMOUNT, context, 0, _NO_SUID_OR_DEVICES)


def _open_path(path: str, top: int | None = None, own_devices: "Container[int]" = (), is_folder: bool = True) -> int:
    """Open a path without following symlinks. Create missing parts, but only on `own_devices`."""
    descriptor = os.open("/", os.O_PATH) if top is None else os.dup(top)
    names = path.split("/")[1:]
    for depth, name in enumerate(names, 1):
        try:
            inner = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=descriptor)
        except FileNotFoundError:
            if os.fstat(descriptor).st_dev not in own_devices:
                raise
            if is_folder or depth < len(names):
                os.mkdir(name, 0o755, dir_fd=descriptor)
            else:
                os.close(os.open(name, os.O_CREAT | os.O_EXCL, 0o444, dir_fd=descriptor))
            inner = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=descriptor)
        os.close(descriptor)
        descriptor = inner
    return descriptor


def _overmount(target: str, inode: int, how: str) -> None:
    mount_point = _open_path(target)
    if os.fstat(mount_point).st_ino != inode:
        sys.exit("The target has been replaced again.")
    if how == "empty folder":
        tree = _tmpfs()
    elif how == "empty file":
        tree = _clone(_open_path("/dev/null"))
    else:
        tree = _clone(mount_point)
    _set_attributes(tree, _READ_ONLY)
    _move(tree, mount_point)


def _overmount_with(tree: int, target: str) -> None:
    mount_point = _open_path(target)
    if not stat.S_ISREG(os.fstat(mount_point).st_mode):
        sys.exit("The target has been replaced again.")
    _set_attributes(tree, _READ_ONLY | _NO_SUID_OR_DEVICES)
    _move(tree, mount_point)


def _clone_source(item: "dict[str, Any]", user_namespaces: list[int]) -> int:
    """Clone an item's source. A descriptor from another mount namespace cannot be cloned, so reopen and check it."""
    source = _open_path(item["source"])
    info = os.fstat(source)
    if [info.st_dev, info.st_ino] != item["inode"]:
        sys.exit("The source has been replaced.")
    user_namespace = 0 if item["id_map"] is None else user_namespaces[item["id_map"]]
    flags = _NO_SUID_OR_DEVICES
    if not item["writable"]:
        flags |= _READ_ONLY
    if user_namespace:
        flags |= _IDMAP
    tree = _clone(source)
    _set_attributes(tree, flags, user_namespace=user_namespace)
    os.close(source)
    return tree


def _assemble(items: "list[dict[str, Any]]", user_namespaces: list[int]) -> int:
    """Build the tree of mounts in our own namespace. Return the folder that stands for the box's root."""
    trees = [_clone_source(item, user_namespaces) if item["source"] else -1 for item in items]
    stage = _tmpfs()
    _move(stage, _open_path("/proc"))
    own_devices = {os.fstat(stage).st_dev}
    root = _open_path("/root", stage, own_devices)
    empty = _open_path("/empty", stage, own_devices, is_folder=False)
    masks = []
    for item, tree in zip(items, trees, strict=True):
        mount_point = _open_path(item["target"], root, own_devices, item["is_folder"])
        if not item["source"]:
            tree = _tmpfs() if item["is_folder"] else _clone(empty)
            masks.append(tree)
            own_devices.add(os.fstat(tree).st_dev)
        _move(tree, mount_point)
    for mask in masks:
        _set_attributes(mask, _READ_ONLY, recursive=False)
    return root


def _hot_mount(namespace: int, request: "dict[str, Any]", user_namespaces: list[int]) -> None:
    """Move each outermost mount into the box together with those inside it.

    This way a folder is never visible without the mounts that protect its parts.
    """
    _unshare_mounts()
    root = _assemble(request["items"], user_namespaces)
    trees = [(item, _clone(_open_path(item["target"], root))) for item in request["tops"]]
    _checked(_libc.setns(namespace, 0))
    _libc.setfsgid(request["gid"])
    _libc.setfsuid(request["uid"])
    # The box's root is read-only. Mount points are made through a writable clone of it, which the guest never sees.
    writable_root = _clone(_open_path(""))
    _set_attributes(writable_root, 0, clear=_READ_ONLY, recursive=False)
    own_devices = {os.stat(folder).st_dev for folder in ("/", "/tmp", "/dev/shm")}
    for item, _ in trees:
        _open_path(item["target"], writable_root, own_devices, item["is_folder"])
    for item, tree in trees:
        # Nothing can be mounted over a mount of a file that the host has deleted, as an editor's save does.
        if not item["is_folder"] and not os.fstat(_open_path(item["target"])).st_nlink:
            _checked(_libc.umount2(os.fsencode(item["target"]), _DETACH_WITHOUT_FOLLOWING))
        _move(tree, _open_path(item["target"]))


def _unshare_mounts() -> None:
    _checked(_libc.unshare(_NEW_MOUNT_NAMESPACE))
    _set_attributes(_open_path(""), 0, propagation=_PRIVATE if _is_root else _SLAVE)


def _serve_hot_mount(namespace: int) -> None:
    child = os.fork()
    if child == 0:  # a trial with no mounts shows whether this host allows the calls
        _hot_mount(namespace, {"items": [], "tops": [], "uid": os.geteuid(), "gid": os.getegid()}, [])
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        sys.exit("This host does not allow mounts to be added to a running box.")
    gateway = _socket.socket(fileno=0)
    gateway.send(b"ready")
    request, ancillary, _, _ = gateway.recvmsg(1 << 16, _socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS))
    while more := gateway.recv(1 << 16):
        request += more
    if request:
        user_namespaces = [descriptor for _, _, data in ancillary for descriptor in memoryview(data).cast("i")]
        _hot_mount(namespace, json.loads(request), user_namespaces)
        gateway.send(b"done")


def _open_low_ports(namespace: int, owner: int) -> None:
    if os.fstat(namespace).st_ino == os.stat("/proc/self/ns/net").st_ino:
        sys.exit("This is the host's network namespace.")
    _libc.setns(owner, 0)  # this fails if we are in that user namespace already
    _checked(_libc.setns(namespace, 0))
    os.write(os.open("/proc/sys/net/ipv4/ip_unprivileged_port_start", os.O_WRONLY), b"0")


def main() -> None:
    namespace = int(sys.argv[1])
    owner = fcntl.ioctl(namespace, _NS_GET_USERNS)
    if sys.argv[2] == "low-ports":
        _open_low_ports(namespace, owner)
        return
    if not _is_root and os.fstat(owner).st_ino != os.stat("/proc/self/ns/user").st_ino:
        _checked(_libc.setns(owner, 0))
    if sys.argv[2] == "hot-mount":
        _serve_hot_mount(namespace)
        return
    plan = json.loads(sys.argv[3])
    if any(source for *_, source in plan):
        _unshare_mounts()  # an ordinary user may clone only the mounts of a namespace of its own
    trees = [_clone(_open_path(source)) if source else None for *_, source in plan]
    _checked(_libc.setns(namespace, 0))
    for (target, inode, how, _), tree in zip(plan, trees, strict=True):
        if tree is None:
            _overmount(target, inode, how)
        else:
            _overmount_with(tree, target)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        os.write(2, b"%d\n" % (error.errno or 0))  # no traceback: that would read source files
        os._exit(1)
    os._exit(0)
