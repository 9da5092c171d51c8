"""Carry out a sync plan: compare files, rename conflicts, pull from the guest and push to it. Everything blocks."""

import contextlib
import errno
import hashlib
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ...hostfs.diff import Baseline
from ...hostfs.safe_dir import AtomicFile, FileStat, SafeDir, mode_for_guest_file
from ...hostfs.transaction import Backup
from ...planning import SyncedVolume
from ...text import some_of
from .client import GuestChange, GuestResult, GuestSyncClient
from .reconcile import FOLDER, UNKNOWN, SyncPlan, conflict_name, lies_in

T = TypeVar("T")

OVER_LIMIT = "These would take more than `disk` in sandbox.toml allows, so they stay in the sandbox"
CONFLICT = "Changed both on the host and in the sandbox. The host's version keeps the name, and the sandbox's is now"

_BATCH_SIZE = 500
_CHUNK_SIZE = 256 * 1024
_CLOCK_TICK = 0.012
_BACKDATE_NS = 20_000_000
_MIN_SIZE = 1024
"""The least that an entry counts for on the host's disk."""
_RACE_ERRORS = (errno.EEXIST, errno.EBUSY, errno.ENOENT)


@dataclass
class SyncBudget:
    """How much one sandbox's changes may add to the host's disk."""

    replaced: Path
    """The folder for backups of the user's files."""
    limit: int = 0
    added: int = 0
    """The bytes that the guest's changes have added so far."""

    @property
    def room(self) -> int:
        return max(0, self.limit - self.added)


@dataclass
class SyncReport:
    """What happened in one sync of all of a sandbox's folders."""

    events: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The paths that the user should hear about, by the text of their notice."""
    unsynced: int = 0
    """The bytes that stay in the volume."""
    is_behind: bool = False
    """True if the host failed to take some of the guest's work."""
    has_saved: bool = False
    """True if a file of the user's was backed up."""

    def notices(self, previous: "SyncReport") -> list[str]:
        """Return a notice for each event that has a path which the previous sync did not report for it."""
        lines = [
            f"{event}: {some_of(paths)}."
            for event, paths in self.events.items()
            if not set(paths).issubset(previous.events.get(event, ()))
        ]
        return lines[:10]


@dataclass
class SyncPass:
    """One pass over one folder, from both sides' listings. Each step updates the baselines of the paths it handles.

    A file that fails is added to the report, and the pass goes on. Any exception leaves `client` out of step.
    """

    synced: SyncedVolume
    baselines: dict[str, Baseline]
    directory: SafeDir
    client: GuestSyncClient
    host: dict[str, FileStat]
    guest: dict[str, FileStat]
    budget: SyncBudget
    report: SyncReport
    is_stale: bool = False
    """True if the host has changed something since it was listed, so that another pass is needed."""

    def baseline(self, path: str) -> Baseline:
        return self.baselines.get(path, Baseline())

    def set_baseline(self, path: str, baseline: Baseline) -> None:
        if baseline.host or baseline.guest:
            self.baselines[path] = baseline
        else:
            self.baselines.pop(path, None)

    def compare(self, plan: SyncPlan) -> None:
        """Decide by content about each path in `plan.compare`, and add it to another of the plan's lists if needed.

        A new stat need not mean new content, and both sides may have written the same.
        """
        for paths in _batches(plan.compare):
            for path, result in zip(paths, self.client.digests(self.synced.agent_path, paths), strict=True):
                try:
                    host_digest = self.directory.digest(path, self.host[path])
                except OSError as error:
                    self._report_failure(path, error.strerror or "")
                    continue
                if result.error:
                    self._report_failure(path, result.error)
                if not result.stat:
                    continue
                old_digest = self.baseline(path).digest
                # A file that is being written counts as changed. To wait for it would mean that a log is never synced.
                is_steady = result.stat == self.guest[path]
                if is_steady and result.digest == host_digest:
                    self.set_baseline(path, Baseline(self.host[path], result.stat, host_digest))
                elif is_steady and result.digest == old_digest:
                    plan.push.append(path)
                elif host_digest == old_digest:
                    plan.pull.append(path)
                else:
                    plan.conflicts.append(path)

    def rename_conflicts(self, conflicts: Sequence[str]) -> None:
        """Rename the guest's versions in the guest, so that a program with one open goes on writing its own."""
        for paths in _batches(conflicts):
            when = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
            moves = [GuestChange("move", path, text=conflict_name(path, when)) for path in paths]
            renamed = set()
            for move, result in self._change_guest(moves):
                if result.error:
                    self._report_failure(move.path, result.error)
                    self.report.is_behind = True
                elif not result.changed:
                    renamed.add(move.path)
                    self.report.events[CONFLICT].append(move.text)
            for path in [path for path in self.baselines if lies_in(path, renamed)]:
                del self.baselines[path]

    def push(self, paths: Sequence[str]) -> None:
        """Make these paths in the guest match the host."""
        removals = []
        additions = []
        for path in sorted(paths):
            on_host = self.host.get(path)
            in_guest = self.guest.get(path)
            if in_guest and (not on_host or FOLDER in (on_host, in_guest)):
                removals.append(GuestChange("remove", path, in_guest))
                in_guest = None
            try:
                if on_host and (addition := self._addition(path, on_host, in_guest)):
                    additions.append(addition)
            except FileNotFoundError:
                pass
            except OSError as error:
                self._report_failure(path, error.strerror or "")
        for change, result in self._change_guest([*reversed(removals), *additions]):
            path = change.path
            if result.error:
                self._report_failure(path, result.error)
            elif change.kind == "remove":
                if not result.changed:
                    self.set_baseline(path, Baseline())
                elif change.expected == FOLDER and path not in self.host:
                    # A folder that still holds something stays in the guest, and comes back only if its content does.
                    self.set_baseline(path, Baseline(guest=FOLDER))
            elif result.stat:
                digest = change.chunks.digest if isinstance(change.chunks, _OutgoingFile) else None
                was_cut_short = change.kind == "file" and not digest
                self.set_baseline(path, Baseline(UNKNOWN if was_cut_short else self.host[path], result.stat, digest))

    def pull(self, paths: Sequence[str]) -> None:
        """Make these paths on the host match the guest, as far as the budget allows."""
        backup = Backup(self.budget.replaced)
        for path in sorted(paths, reverse=True):
            on_host = self.host.get(path)
            in_guest = self.guest.get(path)
            if on_host and (not in_guest or FOLDER in (on_host, in_guest)):
                with self._reporting_errors(path):
                    self._remove_from_host(path, backup)
        files = []
        room = self.budget.room
        for path in sorted(path for path in paths if path in self.guest):
            growth = _charged_size(self.guest[path]) - _charged_size(self.host.get(path))
            if growth > room:
                self._report_over_limit(path, growth)
                continue
            room -= max(growth, 0)
            if self.guest[path] != FOLDER:
                files.append(path)
                continue
            with self._reporting_errors(path):
                self.directory.make_folder(path)
                self.budget.added += _MIN_SIZE
                self.set_baseline(path, Baseline(FOLDER, FOLDER))
        for batch in _batches(files):
            self.client.request_files(self.synced.agent_path, batch)
            for path in batch:
                with self._reporting_errors(path):
                    self._receive(path, backup)

    def _change_guest(self, changes: list[GuestChange]) -> Iterator[tuple[GuestChange, GuestResult]]:
        for batch in _batches(changes):
            yield from zip(batch, self.client.change(self.synced.agent_path, batch), strict=True)

    def _addition(self, path: str, on_host: FileStat, in_guest: FileStat | None) -> GuestChange | None:
        """Return the change that gives the guest the host's entry, or None if the guest has its content already."""
        if on_host == FOLDER:
            return GuestChange("folder", path)
        if on_host.is_symlink:
            return GuestChange("link", path, in_guest, self.directory.read_symlink(path))
        self.directory.open(path).close()  # a file that cannot be read must not arrive empty
        baseline = self.baseline(path)
        if (
            in_guest
            and in_guest == baseline.guest
            and (in_guest.size, in_guest.is_executable) == (on_host.size, on_host.is_executable)
            and self.directory.digest(path, on_host) == baseline.digest
        ):
            self.set_baseline(path, baseline._replace(host=on_host))
            return None
        return GuestChange("file", path, in_guest, like=on_host, chunks=_OutgoingFile(self.directory, path, on_host))

    def _receive(self, path: str, backup: Backup) -> None:
        """Read the next requested file from the guest, and put it at `path` on the host."""
        on_host = self.host.get(path)
        in_guest = self.guest[path]
        baseline = self.baseline(path)
        max_size = self.budget.room + _charged_size(on_host)
        modified = min(in_guest.modified, time.time_ns() - _BACKDATE_NS)  # so that any later write changes the stat
        mode = mode_for_guest_file(on_host, in_guest)
        with contextlib.closing(_IncomingFile(self.directory, path, mode, modified, max_size)) as incoming:
            result = self.client.receive(incoming.write, max(self.budget.limit, in_guest.size))
            file = incoming.result()
            if result.error:
                self._report_failure(path, result.error)
            elif incoming.size > max_size:
                self._report_over_limit(path, incoming.size - _charged_size(on_host))
            elif result.stat:
                guest_stat = result.stat if result.stat.mode == in_guest.mode else UNKNOWN
                if (
                    on_host
                    and on_host == baseline.host
                    and (result.digest, in_guest.is_executable) == (baseline.digest, on_host.is_executable)
                ):
                    self.set_baseline(path, baseline._replace(guest=guest_stat))
                    return
                self._back_up(path, backup)
                written = file.commit(on_host)
                self.budget.added += _charged_size(written) - _charged_size(on_host)
                is_intact = written.size == incoming.size and written.modified <= modified
                host_stat = written if is_intact else UNKNOWN
                self.set_baseline(path, Baseline(host_stat, guest_stat, result.digest, by_guest=is_intact))

    def _remove_from_host(self, path: str, backup: Backup) -> None:
        on_host = self.host[path]
        if on_host == FOLDER:
            self.directory.remove_if_empty(path)
            if self.directory.stat(path):  # it holds something that is new, or that is not synced
                if path not in self.guest:
                    self.set_baseline(path, Baseline(host=FOLDER))
                return
        else:
            self._back_up(path, backup)
            if self.directory.stat(path) != on_host:
                return
            self.directory.remove(path)
        del self.host[path]
        self.budget.added -= _charged_size(on_host)
        self.set_baseline(path, Baseline())

    def _back_up(self, path: str, backup: Backup) -> None:
        """Back up the host's file, unless the guest wrote it: a growing log would fill the disk with old versions."""
        on_host = self.host.get(path)
        baseline = self.baseline(path)
        if on_host and self.synced.keeps_replaced and not (baseline.by_guest and baseline.host == on_host):
            backup.save(self.directory, path, on_host)
            self.report.has_saved = True

    def _report_failure(self, path: str, reason: str) -> None:
        self.report.events[f"Could not be synced ({reason})"].append(path)

    def _report_over_limit(self, path: str, growth: int) -> None:
        self.report.events[OVER_LIMIT].append(path)
        self.report.unsynced += growth
        self.report.is_behind |= self.synced.is_lasting  # or the only copy would be deleted with the volume

    @contextlib.contextmanager
    def _reporting_errors(self, path: str) -> Iterator[None]:
        """Report an OSError of the host's. If the host has only written the file meanwhile, ask for another pass."""
        try:
            yield
        except OSError as error:
            with contextlib.suppress(OSError):
                current = self.directory.stat(path)
                has_changed = current != self.host.get(path) and (not current or current.is_file or current.is_symlink)
                if error.errno in _RACE_ERRORS and has_changed:
                    self.is_stale = True
                    return
            self._report_failure(path, error.strerror or "")
            self.report.is_behind = True


class _OutgoingFile:
    """The chunks of a host file, read only as they are sent."""

    def __init__(self, directory: SafeDir, path: str, listed: FileStat) -> None:
        self.digest: str | None = None
        """Set once the file has been read to its end."""
        self._directory = directory
        self._path = path
        self._listed = listed

    def __iter__(self) -> Iterator[bytes]:
        # File times move in ticks. Wait out the tick of the last change, so that any later write changes the stat.
        time.sleep(max(0, min(_CLOCK_TICK, self._listed.changed / 1e9 + _CLOCK_TICK - time.time())))
        digest = hashlib.sha256()
        remaining = self._listed.size
        with contextlib.suppress(OSError), self._directory.open(self._path) as file:
            while remaining and (chunk := file.read(min(remaining, _CHUNK_SIZE))):
                remaining -= len(chunk)
                digest.update(chunk)
                yield chunk
            self.digest = digest.hexdigest()


class _IncomingFile:
    """A file from the guest. It takes every byte, even those it cannot store, so that the channel stays in step."""

    def __init__(self, directory: SafeDir, path: str, mode: int, modified: int, max_size: int) -> None:
        self.size = 0
        self._max_size = max_size
        self._stack = contextlib.ExitStack()
        self._file: AtomicFile | OSError
        try:
            self._file = self._stack.enter_context(directory.atomic_file(path, mode, modified))
        except OSError as error:
            self._file = error

    def write(self, data: bytes) -> None:
        self.size += len(data)
        try:
            if isinstance(self._file, AtomicFile) and self.size <= self._max_size:
                self._file.write(data)
        except OSError as error:
            self._file = error

    def result(self) -> AtomicFile:
        """Return the uncommitted file, or raise the error that stopped it."""
        if isinstance(self._file, OSError):
            raise self._file
        return self._file

    def close(self) -> None:
        self._stack.close()


def _batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + _BATCH_SIZE] for start in range(0, len(items), _BATCH_SIZE))


def _charged_size(entry: FileStat | None) -> int:
    return max(entry.size, _MIN_SIZE) if entry else 0
