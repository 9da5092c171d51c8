"""Sync one folder of the host with its volume: list both sides, plan a pass and run it. Everything blocks."""

import contextlib
import errno
import functools
import io
import os
from collections.abc import Callable, Container, Iterable

from ...errors import SandboxError
from ...hostfs.diff import Baseline
from ...hostfs.safe_dir import FileStat, SafeDir
from ...planning import SyncedVolume, moved_error
from ...planning.masking import MaskedFiles
from ...policy.autorun_files import ENVIRONMENT_MARKS, is_in_autorun_file, is_unprotected
from ...policy.credential_files import MAX_BYTES, kind_of, mask
from ...policy.folders import within
from ...text import format_size, printable
from .client import GuestSyncClient, too_large
from .reconcile import FOLDER, UNREADABLE, SyncPlan, is_ignored, lies_in, parents, plan_sync
from .sync_pass import SyncBudget, SyncPass, SyncReport

ONLY_FILES = "Only regular files and folders are synced back, so these stay in the sandbox"
HELD = "The host runs such files, so unless `unprotect` in sandbox.toml lists them, these end with the sandbox"
UNDONE = "Protected files were changed in the sandbox and put back, as `unprotect` in sandbox.toml does not list them"
REVIVED = "Deleted on one side but changed on the other, and so kept"

_MAX_PASSES = 3
_WRITE_BITS = 0o222


class MaskedDir(SafeDir):
    """A folder of the host whose credential files are listed and read as their stand-ins."""

    def __init__(self, path: str, masked: MaskedFiles | None) -> None:
        super().__init__(path)
        self.stand_ins: dict[str, str] = {}
        """The stand-in of each credential file, by its path in this folder, as of the last listing."""
        self._masked = masked
        self._changes_seen = -1

    def listing(self, skip: Callable[[str], bool]) -> tuple[dict[str, FileStat], list[str]]:
        listed, unreadable = super().listing(skip)
        # Search for credentials after listing, so that every listed file has been checked.
        if not self._find_stand_ins():
            listed = {path: entry for path, entry in listed.items() if not self._has_unmasked_credentials(path)}
        for path, stand_in in self.stand_ins.items():
            if path in listed:
                entry = FileStat.of(os.stat(stand_in))
                listed[path] = entry._replace(mode=entry.mode & ~_WRITE_BITS)
        return listed, unreadable

    def open(self, path: str) -> io.BufferedReader:
        return open(self.stand_ins[path], "rb") if path in self.stand_ins else super().open(path)

    def mark_written_by_guest(self, written: Iterable[tuple[str, FileStat]]) -> None:
        """Record the files that came from the guest. Whatever credentials they hold, it has them already."""
        for path, entry in written:
            if self._masked and kind_of(full := f"{self.path}/{path}"):
                self._masked.mark_written_by_guest(full, entry.changed)

    def _find_stand_ins(self) -> bool:
        """Update `stand_ins`. Leave them, and return False, if the folder has moved or the sandbox is leaving it."""
        if not self._masked:
            return True
        self._masked.refresh(is_quick=False)
        changes = self._masked.changes
        mounts = self._masked.stand_in_mounts() if changes != self._changes_seen else None
        if not self._masked.covers_folder(self.path, self.inode[1]):
            return False
        if mounts is not None:
            inside = (mount for mount in mounts if within(mount.file, self.path))
            self.stand_ins = {os.path.relpath(mount.file, self.path): mount.stand_in for mount in inside}
            self._changes_seen = changes
        return True

    def _has_unmasked_credentials(self, path: str) -> bool:
        if path not in self.stand_ins and (kind := kind_of(f"{self.path}/{path}")):
            with contextlib.suppress(OSError), self.open(path) as file:
                return mask(kind, file.read(MAX_BYTES + 1)) is not None
        return False


class SyncedFolder:
    """The sync state of one folder and its volume. Like the volume, it outlives each box."""

    def __init__(self) -> None:
        self._is_new_box = True
        self._directory: MaskedDir | None = None
        self._open_directories = contextlib.ExitStack()
        self._baselines: dict[str, Baseline] = {}
        self._environments: set[str] = set()
        """The user's Python environments in the folder, which are not synced."""

    def close(self) -> None:
        """Close the host's folder, and keep the baselines. Call this between boxes, and at the end."""
        self._open_directories.close()
        self._directory = None
        self._is_new_box = True

    def sync(
        self,
        synced: SyncedVolume,
        client: GuestSyncClient,
        budget: SyncBudget,
        report: SyncReport,
        measured: list[str],
        masked: MaskedFiles | None = None,
    ) -> None:
        """Copy each side's changes to the other. The guest also measures its folders `measured`, for `client.used`.

        Problems with single files go into `report`. After an exception, close `client`.
        """
        with contextlib.ExitStack() as stack:
            if synced.inode and not self._directory:  # held open, so that it can be renamed as a mounted folder can
                self._directory = _open(synced, self._open_directories, masked)
            directory = self._directory or _open(synced, stack, masked)
            if not directory:
                return
            directory.path = synced.source  # after a rename, its credential files are known by their new paths
            for _ in range(_MAX_PASSES):
                host, guest = self._list_both_sides(synced, directory, client, measured)
                sync_pass = SyncPass(synced, self._baselines, directory, client, host, guest, budget, report)
                plan = _plan(sync_pass, directory.stand_ins)
                sync_pass.compare(plan)
                sync_pass.rename_conflicts(plan.conflicts)
                sync_pass.pull(plan.pull)
                pulled = ((path, sync_pass.baseline(path)) for path in plan.pull)
                directory.mark_written_by_guest((path, new.host) for path, new in pulled if new.by_guest and new.host)
                _require_room(sync_pass, plan.push)
                sync_pass.push(plan.push)
                if not (plan.conflicts or sync_pass.is_stale):  # a renamed conflict is copied in the next pass
                    break
        report.unsynced += sum(each.guest.size for each in self._baselines.values() if each.guest and not each.host)

    def _list_both_sides(
        self, synced: SyncedVolume, directory: SafeDir, client: GuestSyncClient, measured: list[str]
    ) -> tuple[dict[str, FileStat], dict[str, FileStat]]:
        """Return the host's listing and the guest's. The guest scans its side while the host lists its own."""
        skipped = {*synced.skipped, *self._environments}
        client.begin_scan(synced.agent_path, skipped, measured)
        try:
            listed, unreadable = directory.listing(lambda path: path in skipped or is_ignored(path.rpartition("/")[2]))
        except SandboxError:
            raise too_large(printable(synced.source)) from None
        host = {path: FOLDER if entry.is_folder else entry for path, entry in listed.items() if not entry.is_special}
        host |= {prefix.removesuffix("/"): UNREADABLE for prefix in unreadable}
        new_environments = _environments(host, synced) if synced.is_user_folder else set()
        if new_environments:
            self._environments |= new_environments
            skipped |= new_environments
            host = {path: entry for path, entry in host.items() if not lies_in(path, new_environments)}
        guest = client.finish_scan(synced.agent_path, skipped)
        if self._is_new_box or new_environments:
            guest = {path: entry for path, entry in guest.items() if not lies_in(path, skipped)}
            # The volume may have been lost or emptied. So a file that it lacks was not deleted, and is sent again.
            for path in self._baselines.keys() - guest.keys():
                del self._baselines[path]
            self._is_new_box = False
        return host, guest


def _plan(sync_pass: SyncPass, masked: Container[str]) -> SyncPlan:
    """Plan a pass, set the baselines of the paths that need no copy, and report what the user should know."""
    synced = sync_pass.synced

    @functools.cache
    def protected() -> set[str]:
        return _environments(sync_pass.guest, synced) | set(synced.protected)

    def is_held(path: str) -> bool:
        if path in masked:
            return True
        return synced.is_user_folder and (
            lies_in(path, protected()) or (is_in_autorun_file(path) and not is_unprotected(path, synced.unprotect))
        )

    plan = plan_sync(sync_pass.host, sync_pass.guest, sync_pass.baselines, synced.writable, is_held)
    for path in plan.accept:
        sync_pass.set_baseline(path, Baseline(sync_pass.host.get(path), sync_pass.guest.get(path)))
    events = sync_pass.report.events
    for path in plan.guest_only:
        if not is_held(path):
            events[ONLY_FILES].append(path)
        elif not is_held(next(parents(path))):
            events[HELD].append(path)
    events[UNDONE] += plan.undone
    events[REVIVED] += plan.revived
    return plan


def _open(synced: SyncedVolume, stack: contextlib.ExitStack, masked: MaskedFiles | None) -> MaskedDir | None:
    """Open the host's folder. Return None for a missing protected folder, which may come and go.

    A missing workspace raises SandboxError, because it must not pass for an empty one.
    """
    try:
        directory = stack.enter_context(MaskedDir(synced.source, masked))
    except OSError as error:
        if synced.inode is None:
            return None
        raise moved_error(synced.source, os.strerror(error.errno or errno.EIO)) from None
    if synced.inode not in (None, directory.inode):
        raise moved_error(synced.source, "another has taken its place")
    return directory


def _environments(listing: dict[str, FileStat], synced: SyncedVolume) -> set[str]:
    """Return the Python environments in a listing, except those that `unprotect` names."""
    endings = tuple(f"/{name}" for name in ENVIRONMENT_MARKS)
    folders = {path.rpartition("/")[0] for path in listing if path.endswith(endings)}
    return {path for path in folders if not is_unprotected(path, synced.unprotect)}


def _require_room(sync_pass: SyncPass, pushed: list[str]) -> None:
    size = sum(sync_pass.host[path].size for path in pushed if path in sync_pass.host)
    if size > sync_pass.budget.limit:
        figures = f"{format_size(size)}; the limit is {format_size(sync_pass.budget.limit)}"
        message = printable(f"Sending {sync_pass.synced.source} to the sandbox takes {figures}.")
        raise SandboxError("too_large", message, "Raise `disk`, or move its large files elsewhere.")
