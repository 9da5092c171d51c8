"""The operations that show, apply and discard the changes of a workspace in review."""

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
from ...hostfs.safe_dir import translate_os_errors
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
        folder = copy.real.path
        text = reviews.unified_diff(copy, changes)
        return Diff(folder, listed, text, _token(changes), _selected_paths(request, folder))

    return await _with_changes(call, request, show)


async def apply(call: Call, request: ApplyChanges) -> ReviewResult:
    def write(copy: WorkspaceCopy, changes: list[PendingChange]) -> ReviewResult:
        _check_as_shown(request.as_shown, changes)
        transaction = Transaction(copy.real, call.gateway.runtime_paths.state)
        history = call.gateway.write_history
        window = history.writing_for_a_guest(copy.real.path) if changes else contextlib.nullcontext()
        with translate_os_errors(), window:
            failures = reviews.apply_changes(copy, changes, request.force, transaction)
        return _result(copy, changes, failures, transaction.backup)

    return _record(call, "applied", await _with_changes(call, request, write))


async def discard(call: Call, request: DiscardChanges) -> ReviewResult:
    def drop(copy: WorkspaceCopy, changes: list[PendingChange]) -> ReviewResult:
        _check_as_shown(request.as_shown, changes)
        return _result(copy, changes, reviews.discard_changes(copy, changes, backup), backup)

    def discard_whole_copy(too_large: CopyTooLarge) -> ReviewResult:
        folder = _reviewed_folder(call, request)
        if request.as_shown or _selected_paths(request, folder) not in ([], [os.curdir]):
            raise too_large
        with translate_os_errors():
            reviews.move_copy_to_backup(call.gateway.runtime_paths, folder, backup)
        return ReviewResult(folder, [FileChange(os.curdir, "modified", False, None)], [], str(backup.folder))

    backup = Backup(call.gateway.runtime_paths.state / "replaced")
    try:
        result = await _with_changes(call, request, drop)
    except CopyTooLarge as too_large:
        result = await to_thread_uncancellable(discard_whole_copy, too_large)
    return _record(call, "discarded", result)


def _record(call: Call, verdict: str, result: ReviewResult) -> ReviewResult:
    """Record the event in every sandbox that has the folder in review, since the changes belong to the folder."""
    for sandbox in call.gateway.sandboxes.values():
        workspace = sandbox.plan and sandbox.plan.workspace
        if result.done and workspace and (workspace.path, workspace.mode) == (result.folder, "review"):
            paths = [change.path for change in result.done]
            sandbox.record("reviewed", by=call.principal.label, verdict=verdict, paths=paths)
    return result


async def _with_changes(
    call: Call, request: SelectChanges, work: Callable[[WorkspaceCopy, list[PendingChange]], T]
) -> T:
    """Call `work` in a thread, with the locked copy and the changes that the request selects."""

    def run() -> T:
        folder = _reviewed_folder(call, request)
        with WorkspaceCopy.open(reviews.review_dir(call.gateway.runtime_paths, folder), folder) as copy:
            return work(copy, _select(copy.changes(), _selected_paths(request, folder), folder))

    async with call.reading():
        return await to_thread_uncancellable(run)


def _reviewed_folder(call: Call, request: SelectChanges) -> str:
    """Return the folder in review that a request means, by its sandbox or else by its folder."""
    runtime_paths = call.gateway.runtime_paths
    plan = call.addressed and call.addressed.plan
    if plan:
        folder = plan.workspace.path if plan.workspace.mode == "review" else None
    elif request.sandbox:
        folder = reviews.folder_used_by(runtime_paths, request.sandbox)
        if not (folder or request.folder):
            raise SandboxError(
                "not_found",
                f"No sandbox {quoted(request.sandbox)} has been in review.",
                "To name a folder or a file instead, write it as ./NAME.",
            )
    else:
        folder = None
    if not (plan or folder) and request.folder:
        location = os.path.realpath(request.folder)
        folder = reviews.enclosing_reviewed_folder(runtime_paths, location) or reviews.enclosing_reviewed_folder(
            runtime_paths, os.path.join(location, DEDICATED)
        )
    if folder is None:
        raise SandboxError(
            "not_in_review",
            printable(f"{plan.workspace.path if plan else request.folder} is not in review."),
            'Set workspace = "review" in sandbox.toml, and restart the kernel.',
        )
    return folder


def _selected_paths(request: SelectChanges, top: str) -> list[str]:
    """Return the paths that a request selects in the folder `top`. Naming a folder below `top` selects only that."""
    location = os.path.realpath(request.folder or top)
    if not request.paths and location != top and within(location, top):
        return [os.path.relpath(location, top)]
    return request.paths


def _select(changes: list[PendingChange], paths: Sequence[str], folder: str) -> list[PendingChange]:
    """Return the changes at or below `paths`, or all if there are none. Names are compared as the diff shows them."""
    shown = {printable(change.path) for change in changes}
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
    """Return a digest of both sides of each change, since a diff shows both and `force` overwrites the real one."""
    return digest(*((change.path, change.real, change.copy) for change in changes), length=24)


def _check_as_shown(token: str | None, changes: Sequence[PendingChange]) -> None:
    if token not in (None, _token(changes)):
        raise SandboxError("changed", "The changes are no longer the ones shown.", "Look at the diff again.")


def _describe(change: PendingChange, held: str | None) -> FileChange:
    return FileChange(printable(change.path), change.kind, change.conflict, held)


def _result(
    copy: WorkspaceCopy, changes: Sequence[PendingChange], failures: dict[str, str], backup: Backup
) -> ReviewResult:
    return ReviewResult(
        copy.real.path,
        [_describe(change, None) for change in changes if change.path not in failures],
        [_describe(change, failures[change.path]) for change in changes if change.path in failures],
        str(backup.folder) if backup.folder.exists() else None,
    )


HANDLERS = [pair(DIFF, diff), pair(APPLY, apply), pair(DISCARD, discard)]
