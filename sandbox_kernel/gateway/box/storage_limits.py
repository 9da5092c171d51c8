"""How much more may be saved."""

import shutil
from collections.abc import Sequence

from ...errors import SandboxError
from ...policy.quotas import QuotaStatus
from ...store.snapshots.blobs import StorageAllowance
from ...store.snapshots.store import SnapshotStore
from ...text import format_size

MAX_SNAPSHOTS = 10_000
MAX_BY_A_GUEST = 100
"""Of one workspace."""
_REMEDY = "Delete some with `snapshot delete`"


def in_store(depot: SnapshotStore, standings: Sequence[QuotaStatus]) -> StorageAllowance:
    """Blocks. The store never takes more than it leaves free."""
    held, free = depot.catalog.added(), shutil.disk_usage(depot.blobs.top.parent).free
    why = f"Snapshots take {format_size(held)}, and may not take more than the disk has left ({format_size(free)})."
    rooms = [StorageAllowance((free - held) // 2, SandboxError("no_space", why, f"{_REMEDY}, or free some space."))]
    for standing in standings:
        if standing.quota.name == "storage":
            why = f"It does not fit in the storage quota, of which {standing.figures} is used."
            rooms.append(StorageAllowance(int(standing.left), SandboxError("quota_exceeded", why, standing.hint)))
    return min(rooms, key=lambda room: room.left)


def for_guest(depot: SnapshotStore, folder: str, disk: int) -> StorageAllowance:
    """Blocks. A sandbox must not get around `disk` by saving."""
    held = depot.catalog.added(folder)
    why = f"This workspace's snapshots take {format_size(held)}, and code in it may save {format_size(disk)} in all."
    return StorageAllowance(
        disk - held, SandboxError("quota_exceeded", why, f"{_REMEDY}, or raise `disk` in sandbox.toml.")
    )


def check_count(depot: SnapshotStore, owner: str, guests_folder: str | None) -> None:
    """Blocks."""
    records = depot.named(owner)
    if sum(record.folder == guests_folder for record in records) >= MAX_BY_A_GUEST:
        raise SandboxError(
            "too_many", f"This workspace has {MAX_BY_A_GUEST} snapshots, which is the limit.", f"{_REMEDY}."
        )
    if len(records) >= MAX_SNAPSHOTS:
        raise SandboxError("too_many", f"There are {MAX_SNAPSHOTS:,} snapshots, which is the limit.", f"{_REMEDY}.")


def overfills(size: int, capacity: int) -> SandboxError | None:
    message = f"The snapshot has {format_size(size)}, and the volume's capacity is {format_size(capacity)}."
    return SandboxError("too_large", message, "Use a volume with a larger `capacity`.") if size > capacity else None
