"""The guest's /etc. It is generated, with only those of the host's files that programs need and that hold no secret."""

import fnmatch
import os
import stat
from pathlib import Path

from ..engines import Mount, guest_ids
from ..policy.folders import LAYER, with_home
from ..wire import records
from .host import real

HOME = f"{LAYER}/home"
USER = "sandbox"

_COPIED = (
    *("ld.so.cache", "ld.so.conf", "localtime", "timezone", "os-release", "debian_version", "mime.types"),
    *("protocols", "services", "inputrc", "matplotlibrc", "papersize", "ssl/openssl.cnf", "pki/tls/openssl.cnf"),
)
_MOUNTED = (
    *("ssl/certs", "pki/tls/certs", "pki/ca-trust/extracted", "ca-certificates/extracted", "crypto-policies"),
    *("alternatives", "fonts", "ImageMagick-*", "java-*", "texmf"),
)


def mounts(folder: Path, whole: bool) -> list[Mount]:
    """List the mounts for /etc. `whole` replaces all of /etc, as the host image needs.

    A named image keeps its own /etc, and gets only our accounts and name service.
    """
    # These are mounted one by one even if the whole folder is, or Podman would mount its own over them.
    own = [Mount(str(folder / name), f"/etc/{name}") for name in ("passwd", "group", "hosts", "resolv.conf")]
    if not whole:
        return own
    return [
        Mount(str(folder), "/etc"),
        *own,
        *(Mount(real(path), path) for path in _mounted()),
    ]


def generated(ids: tuple[int, int]) -> dict[str, str]:
    """Return the content of each generated file, for a guest with this user id and group id."""
    uid, gid = ids
    return {
        "passwd": f"{USER}:x:{uid}:{gid}::{HOME}:/bin/sh\nroot:x:0:0::{HOME}:/bin/sh\n"
        "nobody:x:65534:65534::/:/bin/false\n",
        "group": f"{USER}:x:{gid}:\nroot:x:0:\nnogroup:x:65534:\n",
        "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
        "hostname": "sandbox\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        "resolv.conf": f"nameserver {records.NAME_SERVER}\noptions ndots:0\n",
    }


def write(folder: Path, whole: bool) -> None:
    """Write the guest's /etc into a folder. With `whole`, add the host's files and the mount points too."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in generated(guest_ids()).items():
        _put(folder / name, content.encode())
    if whole:
        for path in _mounted():
            (folder / path.removeprefix("/etc/")).mkdir(parents=True, exist_ok=True)
        for name in _COPIED:
            if os.path.isfile(source := f"/etc/{name}") and os.stat(source).st_mode & stat.S_IROTH:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                _put(folder / name, Path(source).read_bytes())


def _put(path: Path, content: bytes) -> None:
    """Write a file, but never in place: an earlier box may have ld.so.cache mapped, and would die of SIGBUS."""
    if not path.exists():
        path.write_bytes(content)
    elif path.read_bytes() != content:
        draft = path.with_name(records.draft_name())
        draft.write_bytes(content)
        draft.replace(path)


def copied() -> list[str]:
    """List the host's files that the host image's /etc has copies of."""
    return [f"/etc/{name}" for name in _COPIED]


def _mounted() -> list[str]:
    names = sorted(os.listdir("/etc"))
    found = (name for pattern in _MOUNTED for name in (fnmatch.filter(names, pattern) if "*" in pattern else [pattern]))
    return [f"/etc/{name}" for name in found if os.path.isdir(f"/etc/{name}")]


def expand_home(path: str) -> str:
    """Replace a leading ~ by the guest's home folder."""
    return with_home(path, HOME)
