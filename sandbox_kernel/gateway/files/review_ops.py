"""Showing, applying and discarding the changes of a workspace in review."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from ...aio import to_thread_uncancellable
from ...api.files import (
    APPLY,
    DIFF,
    DISCARD,
    ApplyChanges,
    Diff,
    DiscardChanges,
    FileChange,
    ReviewResult,
    SelectChanges,
)
from ...api.paths import digest
from ...errors import SandboxError
from ...hostfs import reviews
from ...hostfs.errors import translate_os_errors
from ...hostfs.reviews import unified_diff
from ...hostfs.transaction import Backup, Transaction
from ...hostfs.workspace_copy import CopyTooLarge, PendingChange, WorkspaceCopy
from ...planning.workspace import DEDICATED
from ...policy.folders import within
from ...text import printable, quoted
from ..call import Call, pair

T = TypeVar("T")


async def diff(call: Call, request: SelectChanges) -> Diff:
    def show(copy: WorkspaceCopy, changes: list[PendingChange]) -> Diff:
        listed = [_describe(change, change.held) for change in changes]
        return Diff(
            copy.real.path, listed, unified_diff(copy, changes), _token(changes), _paths(request, copy.real.path)
        )

    return await _with_changes(call, request, show)


async def apply(call: Call, request: ApplyChanges) -> ReviewResult:
    def write(copy: WorkspaceCopy, changes: list[PendingChange]) -> ReviewResult:
        _check_as_shown(request.as_shown, changes)
        transaction = Transaction(copy.real, call.gateway.places.state)
        visit = call.gateway.write_history.writing_for_a_guest(copy.real.path) if changes else contextlib.nullcontext()
        with translate_os_errors(), visit:
            return _outcome(
                copy,
                changes,
                reviews.apply_changes(copy, changes, request.force, transaction),
                transaction.backup,
            )

    return _recorded(call, "applied", await _with_changes(call, request, write))


async def discard(call: Call, request: DiscardChanges) -> ReviewResult:
    def drop(copy: WorkspaceCopy, changes: list[PendingChange]) -> ReviewResult:
        _check_as_shown(request.as_shown, changes)
        return _outcome(copy, changes, reviews.discard_changes(copy, changes, saved), saved)

    def drop_unread(unlistable: CopyTooLarge) -> ReviewResult:
        folder = _folder(call, request)
        if request.as_shown or _paths(request, folder) not in ([], [os.curdir]):
            raise unlistable
        with translate_os_errors():
            reviews.move_copy_to_backup(call.gateway.places, folder, saved)
        return ReviewResult(folder, [FileChange(os.curdir, "modified", False, None)], [], str(saved.folder))

    saved = Backup(call.gateway.places.state / "replaced")
    try:
        settled = await _with_changes(call, request, drop)
    except CopyTooLarge as unlistable:
        settled = await to_thread_uncancellable(drop_unread, unlistable)
    return _recorded(call, "discarded", settled)


def _recorded(call: Call, verdict: str, settled: ReviewResult) -> ReviewResult:
    """The changes are the folder's, so each of its sandboxes in review has the event."""
    for sandbox in call.gateway.sandboxes.values() if settled.done else ():
        space = sandbox.plan and sandbox.plan.workspace
        if space and (space.path, space.mode) == (settled.folder, "review"):
            paths = [change.path for change in settled.done]
            sandbox.record("reviewed", by=call.principal.label, verdict=verdict, paths=paths)
    return settled


async def _with_changes(
    call: Call, request: SelectChanges, work: Callable[[WorkspaceCopy, list[PendingChange]], T]
) -> T:
    def run() -> T:
        folder = _folder(call, request)
        with WorkspaceCopy.open(reviews.review_dir(call.gateway.places, folder), folder) as copy:
            return work(copy, _chosen(copy.changes(), _paths(request, folder), folder))

    async with call.reading():
        return await to_thread_uncancellable(run)


def _folder(call: Call, request: SelectChanges) -> str:
    places, plan = call.gateway.places, call.addressed and call.addressed.plan
    if plan:
        folder = plan.workspace.path if plan.workspace.mode == "review" else None
    elif request.sandbox:
        folder = reviews.folder_used_by(places, request.sandbox)
        if not (folder or request.folder):
            raise SandboxError(
                "not_found",
                f"No sandbox {quoted(request.sandbox)} has been in review.",
                "To name a folder or a file instead, write it as ./NAME.",
            )
    else:
        folder = None
    if not (plan or folder) and request.folder:
        here = os.path.realpath(request.folder)
        folder = reviews.enclosing_reviewed_folder(places, here) or reviews.enclosing_reviewed_folder(
            places, os.path.join(here, DEDICATED)
        )
    if folder is None:
        raise SandboxError(
            "not_in_review",
            printable(f"{plan.workspace.path if plan else request.folder} is not in review."),
            'Set workspace = "review" in sandbox.toml, and restart the kernel.',
        )
    return folder


def _paths(request: SelectChanges, top: str) -> list[str]:
    """To name something below the top is to mean that alone."""
    place = os.path.realpath(request.folder or top)
    return request.paths or ([os.path.relpath(place, top)] if place != top and within(place, top) else [])


def _chosen(changes: list[PendingChange], paths: Sequence[str], folder: str) -> list[PendingChange]:
    """A name that is not UTF-8 is given as it is shown."""
    shown = {printable(change.path): None for change in changes}
    wanted = [printable(os.path.relpath(os.path.join(folder, path), folder)) for path in paths]
    if not wanted or "." in wanted:
        return changes
    for path in wanted:
        if path not in shown and not any(within(other, path) for other in shown):
            raise SandboxError(
                "bad_request",
                f"No change to {quoted(path)} waits for review.",
                "Give paths as the diff shows them, from the top of the workspace.",
            )
    return [change for change in changes if any(within(printable(change.path), path) for path in wanted)]


def _token(changes: Sequence[PendingChange]) -> str:
    """Name both sides of each change, since a diff shows both and `force` overwrites the real one."""
    return digest(*((change.path, change.real, change.copy) for change in changes), length=24)


def _check_as_shown(token: str | None, changes: Sequence[PendingChange]) -> None:
    if token not in (None, _token(changes)):
        raise SandboxError("changed", "The changes are no longer the ones shown.", "Look at the diff again.")


def _describe(change: PendingChange, held: str | None) -> FileChange:
    return FileChange(printable(change.path), change.kind, change.conflict, held)


def _outcome(
    copy: WorkspaceCopy, changes: Sequence[PendingChange], left: dict[str, str], saved: Backup
) -> ReviewResult:
    return ReviewResult(
        copy.real.path,
        [_describe(change, None) for change in changes if change.path not in left],
        [_describe(change, left[change.path]) for change in changes if change.path in left],
        str(saved.folder) if saved.folder.exists() else None,
    )


HANDLERS = [pair(DIFF, diff), pair(APPLY, apply), pair(DISCARD, discard)]
