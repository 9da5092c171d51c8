"""A sandbox's own PersistentVolumeClaim. Plain functions block.

Each of the sandbox's volumes is a folder in the claim, which only a pod can create or remove.
"""

import contextlib
import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from ...aio import to_thread_uncancellable
from ...errors import SandboxError
from ..base import GATEWAY_LABEL, BoxContext, EngineUnavailable, Volume, volume_folders
from . import manifests
from .api import CLAIMS, ApiRefused, CleanupNote, ClusterApi, find_notes
from .exec_session import SetupClient, SetupFailed

log = logging.getLogger(__name__)

_KIND = "claim"


def ensure_claim(api: ClusterApi, pod_context: manifests.PodContext) -> bool:
    """Create the claim if it is missing. Return True if it had to be created."""
    note = _note(api, pod_context.box_context)
    if found := api.get(CLAIMS, note.name):
        if found["metadata"].get("deletionTimestamp"):
            raise SandboxError(
                "start_failed", f"The sandbox's claim {note.name} is being deleted.", "Try again once it has gone."
            )
        note.write(note.discarded())
        return False
    note.write()
    log.debug("Creating the claim %s", note.name)
    try:
        api.create(CLAIMS, manifests.claim(pod_context))
    except ApiRefused as refusal:
        if refusal.status != 409:
            if refusal.status < 500:
                note.remove()
            raise
    return True


def delete_new_claim(api: ClusterApi, context: BoxContext) -> None:
    """Delete a claim whose first box did not start."""
    with contextlib.suppress(EngineUnavailable):
        _delete(_note(api, context))


def wake_scheduler(api: ClusterApi, context: BoxContext, pod: str) -> None:
    """Touch a bound claim, so that the scheduler looks at its pod again.

    A scheduler can miss the binding. It then ignores the pod for five minutes, or until the claim changes.
    """
    name = manifests.claim_name(context)
    with contextlib.suppress(EngineUnavailable):
        if (claim := api.get(CLAIMS, name)) and claim["status"].get("phase") == "Bound":
            api.patch(CLAIMS, name, {"metadata": {"annotations": {"sandbox-kernel.awaited-by": pod}}})


async def prepare_volumes(api: ClusterApi, context: BoxContext, volumes: Sequence[Volume], client: SetupClient) -> None:
    """Remove the folders of discarded volumes, and create those of `volumes`, through a pod that has the claim."""
    note = _note(api, context)
    discarded = await to_thread_uncancellable(note.discarded)
    try:
        await client.call("prepare_folders", manifests.CLAIM_FOLDER, discarded, volume_folders(volumes), timeout=None)
    except SetupFailed as error:
        raise SandboxError(
            "start_failed",
            f"The sandbox's folders could not be made in the claim {note.name}: {error}.",
            "If it is full, raise `storage`. Otherwise choose a `storage_class` that honours fsGroup.",
        ) from None
    if discarded:
        await to_thread_uncancellable(lambda: note.write([name for name in note.discarded() if name not in discarded]))


def discard(context: BoxContext, volumes: Collection[str]) -> None:
    """Mark volumes for removal. No guest sees them again, and their space is freed when the next box starts."""
    for note in find_notes(context.folder, _KIND, manifests.claim_name(context)):
        note.write(sorted({*note.discarded(), *map(manifests.checked_file_name, volumes)}))


def release(context: BoxContext, spared: Collection[str]) -> list[str]:
    """Delete the claim. If any volume is spared, keep the whole claim for the user, and return where to find it."""
    places = []
    for note in find_notes(context.folder, _KIND, manifests.claim_name(context)):
        with contextlib.suppress(EngineUnavailable):  # a sweep tries again
            if spared:
                log.debug("Keeping the claim %s, which holds work that did not reach the user", note.name)
                note.remove()
                places += [f"the folder {name} of the claim {note.name} in {note.api.access}" for name in spared]
                note.api.patch(
                    CLAIMS, note.name, {"metadata": {"ownerReferences": None, "labels": {GATEWAY_LABEL: None}}}
                )
            else:
                _delete(note)
    return places


def sweep(folder: Path) -> None:
    """Delete the claims that a dead gateway noted in its folder."""
    for note in find_notes(folder, _KIND):
        _delete(note)


def _note(api: ClusterApi, context: BoxContext) -> CleanupNote:
    return CleanupNote(api, _KIND, manifests.claim_name(context))


def _delete(note: CleanupNote) -> None:
    log.debug("Deleting the claim %s", note.name)
    note.api.delete(CLAIMS, note.name)
    note.remove()
