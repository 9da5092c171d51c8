"""An older or stricter system: a really old bubblewrap, and a kernel that refuses our helpers."""

import ctypes
import errno
import shutil
import subprocess
import tempfile
from pathlib import Path

from sandbox_kernel.engines.linux import seccomp

from . import daemons
from .cache import once


def old_bubblewrap():
    """Fetch Debian 11's bubblewrap 0.4.1 from this machine's mirror. It has no overlay, descriptor or size options."""

    def fetch(program):
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(_download(Path(folder)), program)

    return once("bubblewrap-bullseye", fetch)


def _download(folder):
    daemons.need("apt-get", "dpkg-deb")
    listed = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    mirrors = [url for url in subprocess.check_output(listed, text=True).split() if url.endswith("/debian/")]
    if not mirrors:
        raise daemons.Missing("this needs a Debian mirror among apt's sources")
    (folder / "lists/partial").mkdir(parents=True)
    (folder / "old.list").write_text(f"deb {mirrors[0]} bullseye main\n")
    places = {"Etc::sourcelist": "old.list", "Etc::sourceparts": "none", "State::lists": "lists", "Cache": "."}
    apt = ["apt-get", "-qq", *(f"-oDir::{name}={folder / path}" for name, path in places.items())]
    for command in (["update"], ["download", "bubblewrap/bullseye"]):
        subprocess.run([*apt, *command], cwd=folder, check=True)
    subprocess.run(["dpkg-deb", "--extract", *folder.glob("bubblewrap*.deb"), folder / "files"], check=True)
    return folder / "files/usr/bin/bwrap"


def refuse_setns():
    """Refuse `setns` to this process and its children. The helpers that enter a box need it; bubblewrap does not."""
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(ctypes.c_uint32(seccomp._ALLOW)))
    action, number = ctypes.c_uint32(seccomp._ERRNO | errno.EPERM), library.seccomp_syscall_resolve_name(b"setns")
    assert library.seccomp_rule_add_array(context, action, number, 0, None) == 0
    assert library.seccomp_load(context) == 0


def is_setns_refused():
    """Return True if `setns` is refused. Where it is allowed, the call fails only for its bad descriptor."""
    ctypes.CDLL(None, use_errno=True).setns(-1, 0)
    return ctypes.get_errno() == errno.EPERM
