"""Whose volumes are whose. A lease is found only by its user's name and that user's own key."""

import os
import secrets
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path

from .. import engines
from ..aio import to_thread_uncancellable
from ..api.shared import MAX_VOLUMES
from ..engines import Site
from ..errors import SandboxError
from ..policy.regions import Region
from .records import Lease, Records


class Leases:
    def __init__(self, records: Records, folder: Path, region_of: Callable[[str], Region]) -> None:
        self._records, self._folder, self._region_of = records, folder, region_of
        # Nobody could come back for them while the service was down, so their time begins again.
        self._all = {(lease.user, lease.key): replace(lease, used=time.time()) for lease in records.leases()}
        self._variables = {name: os.environ[name] for name in engines.VARIABLES if name in os.environ}

    def find(self, user: str, key: str) -> Lease | None:
        return self._all.get((user, key))

    def idle(self, in_use: Collection[str], user: str | None = None) -> list[Lease]:
        """The longest unused first."""
        found = (lease for lease in self._all.values() if lease.id not in in_use and user in (None, lease.user))
        return sorted(found, key=lambda lease: lease.used)

    def take(self, user: str, key: str, profile: str, volumes: Iterable[str]) -> Lease:
        """`keep` it before any volume is made."""
        lease = self.find(user, key) or Lease(secrets.token_hex(6), user, key, profile, set(), 0)
        if len(wanted := lease.volumes.union(volumes)) > MAX_VOLUMES:
            message = f"A sandbox may have {MAX_VOLUMES} volumes at the shared gateway."
            raise SandboxError("too_many", message, "Shut it down and start another, in a folder with fewer projects.")
        lease.volumes, lease.profile, lease.used = wanted, profile, time.time()
        self._all[user, key] = lease
        return lease

    async def keep(self, lease: Lease) -> None:
        await to_thread_uncancellable(self._records.keep_lease, lease)

    def site(self, lease: Lease, box: str = "") -> Site:
        region = self._region_of(lease.profile)
        return Site(self._records.id, f"{lease.id}-{box}", self._folder, self._variables, region, lease.id)

    async def discard(self, lease: Lease, volumes: Collection[str]) -> None:
        await to_thread_uncancellable(engines.discard, self.site(lease), lease.volumes.intersection(volumes))
        lease.volumes = lease.volumes.difference(volumes)
        await self.keep(lease)

    async def release(self, lease: Lease) -> bool:
        """Its key is free at once. If its volumes cannot be removed now, it stays as one that is long overdue."""
        if self._all.get((lease.user, lease.key)) is not lease:
            return False
        del self._all[lease.user, lease.key]
        lease.key, lease.used = f"ended {lease.id}", 0
        is_gone = False
        try:
            is_gone = await to_thread_uncancellable(self._release, lease)
        finally:
            if not is_gone:
                self._all[lease.user, lease.key] = lease
        return is_gone

    def _release(self, lease: Lease) -> bool:
        self._records.keep_lease(lease)
        engines.release(self.site(lease), ())
        # An engine keeps a note, named after the sandbox, of whatever it could not remove.
        if is_gone := not any(self._folder.glob(f"*{lease.id}*")):
            self._records.forget_lease(lease)
        return is_gone
