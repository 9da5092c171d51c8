"""A sandbox's volumes on a daemon that cannot mount this machine's files. Every function blocks.

The gateway's folder has a note for each pair of sandbox and daemon with volumes. That is how they are found again.
"""

import contextlib
import hashlib
import io
import json
import logging
import tarfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ..base import GATEWAY_LABEL, SANDBOX_LABEL, BoxContext, BoxSpec, EngineUnavailable, Volume, volume_folders
from . import config
from .address import DaemonAddress
from .daemon import Daemon, connect, read_note

log = logging.getLogger(__name__)

_NOTE_PREFIX = "volumes-"
_SETUP_FOLDER = "/run/sandbox-volumes"


def ensure_volumes(daemon: Daemon, spec: BoxSpec, context: BoxContext, ids: tuple[int, int], container: str) -> BoxSpec:
    """Create the missing volumes, with the help of a temporary container of this name.

    Return the spec with the volumes under their names on the daemon, and with one more volume for /etc.
    """
    assert spec.image
    etc = "etc-" + _digest(daemon.image_id(spec.image), sorted(spec.etc.items()))
    needed = (*spec.volumes, Volume(etc, "/etc", writable=False))
    volumes = [replace(volume, name=_full_name(context.gateway, context.sandbox, volume.name)) for volume in needed]
    labels = {GATEWAY_LABEL: context.gateway, SANDBOX_LABEL: context.sandbox}
    (context.folder / f"{_NOTE_PREFIX}{context.sandbox}-{_digest(daemon.address)}").write_text(
        json.dumps(daemon.address)
    )
    if missing := {volume.name for volume in volumes} - set(daemon.volumes(labels)):
        log.debug("Creating the volumes %s at %s", sorted(missing), daemon.address)
        # A new volume belongs to root. Extracting a tar file into an unstarted container gives it to the guest.
        to_set_up = [Volume(volume.name, f"{_SETUP_FOLDER}/{volume.name}") for volume in volumes[:-1]]
        mounted = [*dict.fromkeys(to_set_up), Volume(volumes[-1].name, "/etc")]
        try:
            for name in missing:
                daemon.create_volume(name, labels)
            daemon.create(config.unstarted_container(spec.image, mounted, context), container)
            daemon.unpack(container, _archive(volume_folders(volumes[:-1]), spec.etc, ids))
        except BaseException:
            daemon.remove(container)
            with contextlib.suppress(EngineUnavailable):
                daemon.remove_volumes(missing)
            raise
        daemon.remove(container)
    return replace(spec, volumes=tuple(volumes))


def discard(context: BoxContext, names: Collection[str]) -> None:
    for _, daemon in _noted_daemons(context.folder, context.sandbox):
        daemon.remove_volumes(_full_name(context.gateway, context.sandbox, name) for name in names)


def release(gateway: str, folder: Path, sandbox: str, spared: Collection[str]) -> list[str]:
    """Remove a sandbox's volumes except the spared ones, and say where those are. The user must remove them."""
    kept = {_full_name(gateway, sandbox, name) for name in spared}
    places = []
    for note, daemon in _noted_daemons(folder, sandbox):
        found = set(daemon.volumes({GATEWAY_LABEL: gateway, SANDBOX_LABEL: sandbox}))
        daemon.remove_volumes(found - kept)
        places += [f"the volume {name} on {daemon.address}" for name in sorted(found & kept)]
        note.unlink(missing_ok=True)
    return places


def abandon(context: BoxContext, names: Collection[str]) -> list[str]:
    """Forget a sandbox's volumes on unreachable daemons, so that no sweep deletes the work in them.

    Return where to find those named.
    """
    places = []
    for note in context.folder.glob(f"{_NOTE_PREFIX}{context.sandbox}-*"):
        address = read_note(note)
        rest = f"(with the others of `docker volume ls -f label={SANDBOX_LABEL}={context.sandbox}`)"
        places += [
            f"the volume {_full_name(context.gateway, context.sandbox, name)} on {address} {rest}" for name in names
        ]
        note.unlink()
    return places


def noted_sandboxes(folder: Path) -> set[str]:
    return {note.name.split("-")[1] for note in folder.glob(f"{_NOTE_PREFIX}*")}


def _noted_daemons(folder: Path, sandbox: str) -> Iterator[tuple[Path, Daemon]]:
    for note in folder.glob(f"{_NOTE_PREFIX}{sandbox}-*"):
        if address := read_note(note):
            yield note, connect(address)


def _full_name(gateway: str, sandbox: str, name: str) -> str:
    return f"sandbox-kernel-{gateway}-{sandbox}-{name}"


def _digest(*parts: str | DaemonAddress | list[tuple[str, str]]) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]


def _archive(folders: Iterable[str], etc: Mapping[str, str], ids: tuple[int, int]) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path in folders:
            folder = tarfile.TarInfo(f"{_SETUP_FOLDER}/{path}".lstrip("/"))
            folder.type = tarfile.DIRTYPE
            folder.mode = 0o755
            folder.uid, folder.gid = ids
            tar.addfile(folder)
        for name, text in etc.items():
            file = tarfile.TarInfo(f"etc/{name}")
            file.size = len(text.encode())
            tar.addfile(file, io.BytesIO(text.encode()))
    return archive.getvalue()
