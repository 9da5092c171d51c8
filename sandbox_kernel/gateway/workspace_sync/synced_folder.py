"""One folder and its volume, and a round that makes them alike. It blocks."""

import contextlib
import errno
import io
import os
import secrets
import time
from collections.abc import Callable, Container, Iterable

from ...errors import SandboxError
from ...hostfs.safe_dir import FileStat, SafeDir
from ...planning import SyncedVolume, moved_error
from ...planning.masking import MaskedFiles
from ...policy.autorun_files import ENVIRONMENT_MARKS, is_in_autorun_file, is_unprotected
from ...policy.credential_files import MAX_BYTES, kind_of, mask
from ...policy.folders import within
from ...text import format_size, printable
from .client import GuestChange, GuestSyncClient, batches, too_large
from .reconcile import FOLDER, UNREADABLE, Baseline, SyncPlan, conflict_name, is_ignored, lies_in, parents, plan_sync
from .sync_pass import SyncBudget, SyncPass, SyncReport, pull, push

_WRITE_BITS = 0o222


class MaskedDir(SafeDir):
    """A folder of the host whose credential files are listed and read as their stand-ins."""

    def __init__(self, path: str, masked: MaskedFiles | None) -> None:
        super().__init__(path)
        self.stand_ins: dict[str, str] = {}
        """By the paths in this folder, as of the last listing."""
        self._masked = masked
        self._changes_seen = -1

    def listing(self, skip: Callable[[str], bool]) -> tuple[dict[str, FileStat], list[str]]:
        listed, unreadable = super().listing(skip)
        # Afterwards, so that no file is listed that has not been looked at.
        if not self._find_stand_ins():
            listed = {path: stamp for path, stamp in listed.items() if not self._has_unmasked_credentials(path)}
        for path, stand_in in self.stand_ins.items():
            if path in listed:
                stamp = FileStat.of(os.stat(stand_in))
                listed[path] = stamp._replace(mode=stamp.mode & ~_WRITE_BITS)
        return listed, unreadable

    def open(self, path: str) -> io.BufferedReader:
        return open(self.stand_ins[path], "rb") if path in self.stand_ins else super().open(path)

    def leave_to_guest(self, written: Iterable[tuple[str, FileStat]]) -> None:
        """Record the files that came from the guest. Whatever credentials they hold, it has them already."""
        for path, stamp in written:
            if self._masked and kind_of(full := f"{self.path}/{path}"):
                self._masked.mark_written_by_guest(full, stamp.changed)

    def _find_stand_ins(self) -> bool:
        """Return False if this folder has been moved, or the sandbox is about to leave it. Its stand-ins then stay."""
        if not self._masked:
            return True
        self._masked.refresh(is_quick=False)
        changes = self._masked.changes
        spots = self._masked.stand_in_mounts() if changes != self._changes_seen else None
        if not self._masked.covers_folder(self.path, self.inode[1]):
            return False
        if spots is not None:
            inside = (spot for spot in spots if within(spot.file, self.path))
            self.stand_ins = {os.path.relpath(spot.file, self.path): spot.stand_in for spot in inside}
            self._changes_seen = changes
        return True

    def _has_unmasked_credentials(self, path: str) -> bool:
        if path not in self.stand_ins and (kind := kind_of(f"{self.path}/{path}")):
            with contextlib.suppress(OSError), self.open(path) as file:
                return mask(kind, file.read(MAX_BYTES + 1)) is not None
        return False


ONLY_FILES = "Only regular files and folders are synced back, so these stay in the sandbox"
HELD = "The host runs such files, so unless `unprotect` in sandbox.toml lists them, these end with the sandbox"
UNDONE = "Protected files were changed in the sandbox and put back, as `unprotect` in sandbox.toml does not list them"
REVIVED = "Deleted on one side but changed on the other, and so kept"
CONFLICT = "Changed both on the host and in the sandbox. The host's version keeps the name, and the sandbox's is now"


class SyncedFolder:
    """It outlives boxes, as the volume does."""

    def __init__(self) -> None:
        self._is_new_box = True
        self._tree: MaskedDir | None = None
        self._held = contextlib.ExitStack()
        self._base: dict[str, Baseline] = {}
        self._environments: set[str] = set()

    def close(self) -> None:
        """Call it between boxes, and at the end."""
        self._held.close()
        self._tree, self._is_new_box = None, True

    def sync(
        self,
        synced: SyncedVolume,
        far: GuestSyncClient,
        account: SyncBudget,
        report: SyncReport,
        measured: list[str],
        masked: MaskedFiles | None = None,
    ) -> None:
        with contextlib.ExitStack() as stack:
            if synced.inode:  # held open, so that it may be renamed as a mounted one may
                self._tree = self._tree or _open(synced, self._held, masked)
            if not (tree := self._tree or _open(synced, stack, masked)):
                return
            for _ in range(3):  # what is moved aside crosses in the next pass
                round = SyncPass(
                    synced, self._base, tree, far, *self._look(synced, tree, far, measured), account, report
                )
                steps = self._decide(round, tree.stand_ins)
                _compare(round, steps)
                _move_aside(round, steps.aside)
                pull(round, steps.pull)
                pulled = ((path, round.then(path)) for path in steps.pull)
                tree.leave_to_guest((path, now.here) for path, now in pulled if now.by_guest and now.here)
                _check_room(round, steps.push)
                push(round, steps.push)
                if not (steps.aside or round.is_stale):
                    break
        report.unsynced += sum(each.there.size for each in self._base.values() if each.there and not each.here)

    def _look(
        self, synced: SyncedVolume, tree: SafeDir, far: GuestSyncClient, measured: list[str]
    ) -> tuple[dict[str, FileStat], dict[str, FileStat]]:
        skipped = {*synced.skipped, *self._environments}
        far.begin_scan(synced.agent_path, skipped, measured)
        try:
            listed, unreadable = tree.listing(lambda path: path in skipped or is_ignored(path.rpartition("/")[2]))
        except SandboxError:
            raise too_large(printable(synced.source)) from None
        here = {
            path: FOLDER if s.is_folder else s for path, s in listed.items() if s.is_file or s.is_symlink or s.is_folder
        }
        here |= {prefix.removesuffix("/"): UNREADABLE for prefix in unreadable}
        if new := _environments(here, synced) if synced.is_user_folder else set():
            self._environments |= new
            skipped |= new
            here = {path: stamp for path, stamp in here.items() if not lies_in(path, new)}
        there = far.finish_scan(synced.agent_path, skipped)
        if self._is_new_box or new:
            there = {path: stamp for path, stamp in there.items() if not lies_in(path, skipped)}
            # Its volume may have been lost or emptied, so what it lacks was not deleted: it is sent again.
            for path in [path for path in self._base if path not in there]:
                del self._base[path]
            self._is_new_box = False
        return here, there

    def _decide(self, round: SyncPass, masked: Container[str]) -> SyncPlan:
        synced, environments = round.synced, None

        def is_held(path: str) -> bool:
            nonlocal environments
            if path in masked or not synced.is_user_folder:
                return path in masked
            if environments is None:
                environments = _environments(round.there, synced) | set(synced.protected)
            return lies_in(path, environments) or (
                is_in_autorun_file(path) and not is_unprotected(path, synced.unprotect)
            )

        steps = plan_sync(round.here, round.there, self._base, synced.writable, is_held)
        for path in steps.agree:
            round.agree(path, Baseline(round.here.get(path), round.there.get(path)))
        events = round.report.events
        for path in steps.stranded:
            if not is_held(path):
                events[ONLY_FILES].append(path)
            elif not is_held(next(parents(path))):
                events[HELD].append(path)
        events[UNDONE] += steps.undone
        events[REVIVED] += steps.revived
        return steps


def _open(synced: SyncedVolume, stack: contextlib.ExitStack, masked: MaskedFiles | None) -> MaskedDir | None:
    """A protected folder may come and go. A workspace that has gone must not pass for an empty one."""
    try:
        tree = stack.enter_context(MaskedDir(synced.source, masked))
    except OSError as error:
        if synced.inode is None:
            return None
        raise moved_error(synced.source, os.strerror(error.errno or errno.EIO)) from None
    if synced.inode not in (None, tree.inode):
        raise moved_error(synced.source, "another has taken its place")
    return tree


def _environments(listing: dict[str, FileStat], synced: SyncedVolume) -> set[str]:
    marks = tuple(f"/{name}" for name in ENVIRONMENT_MARKS)
    found = {path.rpartition("/")[0] for path in listing if path.endswith(marks)}
    return {path for path in found if not is_unprotected(path, synced.unprotect)}


def _check_room(round: SyncPass, paths: list[str]) -> None:
    if (size := sum(round.here[path].size for path in paths if path in round.here)) > round.account.limit:
        figures = f"{format_size(size)}; the limit is {format_size(round.account.limit)}"
        message = printable(f"Sending {round.synced.source} to the sandbox takes {figures}.")
        raise SandboxError("too_large", message, "Raise `disk`, or move its large files elsewhere.")


def _compare(round: SyncPass, steps: SyncPlan) -> None:
    """A new stamp need not mean new bytes, and both sides may have written the same."""
    for paths in batches(steps.compare):
        for path, theirs in zip(paths, round.far.digests(round.synced.agent_path, paths), strict=True):
            mine, then = round.here[path], round.then(path)
            try:
                digest = round.tree.digest(path, mine)
            except OSError as error:
                round.failed(path, error.strerror or "")
                continue
            if theirs.error:
                round.failed(path, theirs.error)
            if theirs.stamp != round.there[path]:
                # One that is being written cannot be waited for, or a log would never be synced.
                steps.aside += [path] * bool(theirs.stamp and digest != then.digest)
                steps.pull += [path] * bool(theirs.stamp and digest == then.digest)
            elif digest == theirs.digest:
                round.agree(path, Baseline(mine, theirs.stamp, digest))
            elif then.digest == theirs.digest:
                steps.push.append(path)
            else:
                (steps.pull if then.digest == digest else steps.aside).append(path)


def _move_aside(round: SyncPass, conflicts: list[str]) -> None:
    """By renaming it there, so that a program that has it open goes on writing to its own version."""
    for paths in batches(conflicts):
        when = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        moves = [GuestChange("move", path, text=conflict_name(path, when)) for path in paths]
        done = set()
        for move, outcome in zip(moves, round.far.change(round.synced.agent_path, moves), strict=True):
            if outcome.error:
                round.failed(move.path, outcome.error)
                round.report.is_behind = True
            elif not outcome.changed:
                done.add(move.path)
                round.report.events[CONFLICT].append(move.text)
        for path in [path for path in round.base if lies_in(path, done)]:
            del round.base[path]
