"""Making one sandbox's plans, and keeping the records that must exist before its guest runs."""

import asyncio
from typing import TextIO

from ..api.messages import Caller, Create
from ..engines import to_completion
from ..hostfs import reviews
from ..hostfs.marks import Marks
from ..hostfs.store import Store
from . import planning


class Planner:
    def __init__(self, request: Create, names: list[str], folders: planning.Folders, store: Store) -> None:
        """`names` are all that the sandbox goes by, its id first."""
        self._request, self._names, self._folders, self._store = request, names, folders, store
        self._reviews: dict[str, TextIO] = {}

    async def plan(self, caller: Caller, earlier: planning.Plan | None) -> planning.Plan:
        return await to_completion(self._plan, caller, earlier)

    async def finish(self) -> list[str]:
        """Call it once the guest has gone. Returns what the user should know."""
        notes = []
        for folder, in_use in self._reviews.items():
            in_use.close()
            notes += await asyncio.to_thread(reviews.reminders, self._folders.places, folder)
        return notes

    def _plan(self, caller: Caller, earlier: planning.Plan | None) -> planning.Plan:
        plan = planning.make_plan(self._request, caller, self._folders, self._store, earlier, self._join_review)
        Marks(self._store).begin(self._names[0], plan.exposed, plan.off_limits)
        return plan

    def _join_review(self, folder: str) -> None:
        if folder not in self._reviews:
            self._reviews[folder] = reviews.join(self._folders.places, folder, self._names)
