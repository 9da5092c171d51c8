"""The limits on the size and number of snapshots."""

import shutil
from collections.abc import Sequence

from ...errors import SandboxError
from ...policy.quotas import QuotaStatus
from ...store.snapshots.blobs import StorageAllowance
from ...store.snapshots.store import SnapshotStore
from ...text import format_size

MAX_SNAPSHOTS = 10_000
MAX_BY_A_GUEST = 100
"""The most snapshots that code in one workspace may save."""
_DELETE_HINT = "Delete some with `snapshot delete`"


def in_store(store: SnapshotStore, quotas: Sequence[QuotaStatus]) -> StorageAllowance:
    """Return how much more the store may take, within the quotas. It never takes more than it leaves free. Blocks."""
    used = store.catalog.added()
    free = shutil.disk_usage(store.blobs.top.parent).free
    message = f"Snapshots take {format_size(used)}, and may not take more than the disk has left ({format_size(free)})."
    allowances = [
        StorageAllowance((free - used) // 2, SandboxError("no_space", message, f"{_DELETE_HINT}, or free some space."))
    ]
    for status in quotas:
        if status.quota.name == "storage":
            message = f"It does not fit in the storage quota, of which {status.figures} is used."
            allowances.append(StorageAllowance(int(status.left), SandboxError("quota_exceeded", message, status.hint)))
    return min(allowances, key=lambda allowance: allowance.left)


def for_guest(store: SnapshotStore, folder: str, disk: int) -> StorageAllowance:
    """Return how much more the code in a workspace may save, so that it cannot get around `disk` by saving. Blocks."""
    used = store.catalog.added(folder)
    error = SandboxError(
        "quota_exceeded",
        f"This workspace's snapshots take {format_size(used)}, and code in it may save {format_size(disk)} in all.",
        f"{_DELETE_HINT}, or raise `disk` in sandbox.toml.",
    )
    return StorageAllowance(disk - used, error)


def check_count(store: SnapshotStore, owner: str, guest_workspace: str | None) -> None:
    """Raise SandboxError if there are too many snapshots. Give `guest_workspace` if the guest is saving. Blocks."""
    records = store.named(owner)
    if sum(record.folder == guest_workspace for record in records) >= MAX_BY_A_GUEST:
        raise SandboxError(
            "too_many", f"This workspace has {MAX_BY_A_GUEST} snapshots, which is the limit.", f"{_DELETE_HINT}."
        )
    if len(records) >= MAX_SNAPSHOTS:
        raise SandboxError(
            "too_many", f"There are {MAX_SNAPSHOTS:,} snapshots, which is the limit.", f"{_DELETE_HINT}."
        )


def check_capacity(size: int, capacity: int) -> None:
    """Raise SandboxError if a snapshot does not fit in a volume."""
    if size > capacity:
        message = f"The snapshot has {format_size(size)}, and the volume's capacity is {format_size(capacity)}."
        raise SandboxError("too_large", message, "Use a volume with a larger `capacity`.")
