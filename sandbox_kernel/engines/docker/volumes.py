"""A sandbox's files on a daemon that cannot see this machine's. All of it blocks.

The gateway's folder has a note for each sandbox and daemon with volumes, which is how they are found again.
"""

import contextlib
import hashlib
import io
import json
import tarfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ..base import BoxContext, BoxSpec, EngineUnavailable, Volume, volume_folders
from ..containers import GATEWAY_LABEL, SANDBOX_LABEL
from . import config
from . import daemon as docker_daemon
from .address import DaemonAddress
from .daemon import Daemon

_NOTE = "volumes-"
_DOORS = "/run/sandbox-volumes"


def provide(daemon: Daemon, spec: BoxSpec, site: BoxContext, ids: tuple[int, int], helper: str) -> BoxSpec:
    """Make the volumes that are missing. The result has them by their names on the daemon, and /etc among them."""
    assert spec.image
    etc = "etc-" + _digest(daemon.image_id(spec.image), sorted(spec.etc.items()))
    wanted = (*spec.volumes, Volume(etc, "/etc", writable=False))
    volumes = [replace(volume, name=_full_name(site.gateway, site.sandbox, volume.name)) for volume in wanted]
    labels = {GATEWAY_LABEL: site.gateway, SANDBOX_LABEL: site.sandbox}
    (site.folder / f"{_NOTE}{site.sandbox}-{_digest(daemon.address)}").write_text(json.dumps(daemon.address))
    if missing := {volume.name for volume in volumes} - set(daemon.volumes(labels)):
        # A new volume belongs to root. A container that never starts is the way to hand it to the guest.
        doors = [Volume(volume.name, f"{_DOORS}/{volume.name}") for volume in volumes[:-1]]
        mounted = [*dict.fromkeys(doors), Volume(volumes[-1].name, "/etc")]
        try:
            for name in missing:
                daemon.create_volume(name, labels)
            daemon.create(config.unstarted_container(spec.image, mounted, site), helper)
            daemon.unpack(helper, _archive(volume_folders(volumes[:-1]), spec.etc, ids))
        except BaseException:
            daemon.remove(helper)
            with contextlib.suppress(EngineUnavailable):
                daemon.remove_volumes(missing)
            raise
        daemon.remove(helper)
    return replace(spec, volumes=tuple(volumes))


def discard(site: BoxContext, names: Collection[str]) -> None:
    for _, daemon in _noted(site.folder, site.sandbox):
        daemon.remove_volumes(_full_name(site.gateway, site.sandbox, name) for name in names)


def release(gateway: str, folder: Path, sandbox: str, spared: Collection[str]) -> list[str]:
    """Remove all but the spared, and say where those are. They are then the user's to remove."""
    kept, left = {_full_name(gateway, sandbox, name) for name in spared}, []
    for note, daemon in _noted(folder, sandbox):
        found = set(daemon.volumes({GATEWAY_LABEL: gateway, SANDBOX_LABEL: sandbox}))
        daemon.remove_volumes(found - kept)
        left += [f"the volume {name} on {daemon.address}" for name in sorted(found & kept)]
        note.unlink(missing_ok=True)
    return left


def abandon(site: BoxContext, names: Collection[str]) -> list[str]:
    """Leave a sandbox's volumes on daemons that cannot be asked, so that no sweep takes the work in them."""
    left = []
    for note in site.folder.glob(f"{_NOTE}{site.sandbox}-*"):
        address = docker_daemon.noted(note)
        rest = f"(with the others of `docker volume ls -f label={SANDBOX_LABEL}={site.sandbox}`)"
        left += [f"the volume {_full_name(site.gateway, site.sandbox, name)} on {address} {rest}" for name in names]
        note.unlink()
    return left


def sandboxes(folder: Path) -> set[str]:
    return {note.name.split("-")[1] for note in folder.glob(f"{_NOTE}*")}


def _noted(folder: Path, sandbox: str) -> Iterator[tuple[Path, Daemon]]:
    for note in folder.glob(f"{_NOTE}{sandbox}-*"):
        if address := docker_daemon.noted(note):
            yield note, docker_daemon.connect(address)


def _full_name(gateway: str, sandbox: str, name: str) -> str:
    return f"sandbox-kernel-{gateway}-{sandbox}-{name}"


def _digest(*parts: str | DaemonAddress | list[tuple[str, str]]) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]


def _archive(folders: Iterable[str], etc: Mapping[str, str], ids: tuple[int, int]) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path in folders:
            folder = tarfile.TarInfo(f"{_DOORS}/{path}".lstrip("/"))
            folder.type, folder.mode, (folder.uid, folder.gid) = tarfile.DIRTYPE, 0o755, ids
            tar.addfile(folder)
        for name, text in etc.items():
            file = tarfile.TarInfo(f"etc/{name}")
            file.size = len(text.encode())
            tar.addfile(file, io.BytesIO(text.encode()))
    return archive.getvalue()
