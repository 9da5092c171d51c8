"""A sandbox's own claim. Each of its volumes is a folder there, which only a pod can make or remove."""

import contextlib
from collections.abc import Collection, Sequence
from pathlib import Path

from ...aio import to_thread_uncancellable
from ...errors import SandboxError
from ..base import BoxContext, EngineUnavailable, Volume, volume_folders
from ..containers import GATEWAY_LABEL
from . import api as notes
from . import manifests
from .api import CLAIMS, ApiRefused, CleanupNote, ClusterApi
from .exec_session import SetupClient, SetupFailed

_KIND = "claim"


def provide(api: ClusterApi, setting: manifests.PodContext) -> bool:
    """Blocks. Whether it is new."""
    note = _note(api, setting.site)
    if found := api.get(CLAIMS, note.name):
        if found["metadata"].get("deletionTimestamp"):
            raise SandboxError(
                "start_failed", f"The sandbox's claim {note.name} is being deleted.", "Try again once it has gone."
            )
        note.write(note.discarded())
        return False
    note.write()
    try:
        api.create(CLAIMS, manifests.claim(setting))
    except ApiRefused as refusal:
        if refusal.status != 409:
            if refusal.status < 500:
                note.remove()
            raise
    return True


def withdraw(api: ClusterApi, site: BoxContext) -> None:
    """Blocks. For a new one, whose first box did not start."""
    with contextlib.suppress(EngineUnavailable):
        _delete(_note(api, site))


def wake_scheduler(api: ClusterApi, site: BoxContext, pod: str) -> None:
    """Blocks. A scheduler can miss a claim's binding, and then leaves its pod for five minutes, or until it changes."""
    name = manifests.claim_name(site.gateway, site.sandbox)
    with contextlib.suppress(EngineUnavailable):
        if (claim := api.get(CLAIMS, name)) and claim["status"].get("phase") == "Bound":
            api.patch(CLAIMS, name, {"metadata": {"annotations": {"sandbox-kernel.awaited-by": pod}}})


async def prepare(api: ClusterApi, site: BoxContext, volumes: Sequence[Volume], errands: SetupClient) -> None:
    note = _note(api, site)
    going = await to_thread_uncancellable(note.discarded)
    try:
        await errands.ask("folders", manifests.CLAIM_FOLDER, going, volume_folders(volumes), patience=None)
    except SetupFailed as error:
        raise SandboxError(
            "start_failed",
            f"The sandbox's folders could not be made in the claim {note.name}: {error}.",
            "If it is full, raise `storage`. Otherwise choose a `storage_class` that honours fsGroup.",
        ) from None
    if going:
        await to_thread_uncancellable(lambda: note.write([name for name in note.discarded() if name not in going]))


def discard(site: BoxContext, volumes: Collection[str]) -> None:
    """Blocks. No guest sees them again, and their room is freed as the next box starts."""
    for note in notes.find_notes(site.folder, _KIND, manifests.claim_name(site.gateway, site.sandbox)):
        note.write(sorted({*note.discarded(), *map(manifests.checked_file_name, volumes)}))


def release(site: BoxContext, spared: Collection[str]) -> list[str]:
    """Blocks. To spare one volume is to keep the whole claim."""
    left = []
    for note in notes.find_notes(site.folder, _KIND, manifests.claim_name(site.gateway, site.sandbox)):
        with contextlib.suppress(EngineUnavailable):  # a sweep tries again
            if spared:
                note.remove()
                left += [f"the folder {name} of the claim {note.name} in {note.api.access}" for name in spared]
                note.api.patch(
                    CLAIMS, note.name, {"metadata": {"ownerReferences": None, "labels": {GATEWAY_LABEL: None}}}
                )
            else:
                _delete(note)
    return left


def sweep(folder: Path) -> None:
    for note in notes.find_notes(folder, _KIND):
        _delete(note)


def _note(api: ClusterApi, site: BoxContext) -> CleanupNote:
    return CleanupNote(api, _KIND, manifests.claim_name(site.gateway, site.sandbox))


def _delete(note: CleanupNote) -> None:
    note.api.delete(CLAIMS, note.name)
    note.remove()
