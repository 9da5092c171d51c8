"""One host key for all of a state folder's sandboxes. It guards nothing, but ssh insists that it stay the same."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import asyncssh

from ...api.paths import RuntimePaths
from ...errors import SandboxError

ALIAS = "jupyter-sandbox"


def known_hosts(places: RuntimePaths) -> Path:
    return places.state / "ssh/known_hosts"


def host_key(places: RuntimePaths) -> asyncssh.SSHKey:
    """Made on first use. Two first uses at once agree on one."""
    path, known = places.state / "ssh/host_key", known_hosts(places)
    places.prepare()
    try:
        path.parent.mkdir(0o700, exist_ok=True)
        if not path.exists():
            with contextlib.suppress(FileExistsError):
                _put(path, asyncssh.generate_private_key("ssh-ed25519").export_private_key(), os.link)
        key = asyncssh.import_private_key(path.read_bytes())
        line = f"{ALIAS} ".encode() + key.export_public_key()
        if not known.exists() or known.read_bytes() != line:
            _put(known, line, os.replace)
    except (OSError, asyncssh.KeyImportError) as error:
        message = f"The SSH host key cannot be used: {getattr(error, 'strerror', None) or error}."
        raise SandboxError("bad_folder", message, f"Remove {path.parent}, and a new key will be made.") from None
    return key


def _put(path: Path, data: bytes, place: Callable[[str, Path], None]) -> None:
    """Whole, and for this user alone."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        place(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
