"""What the steps of one round share."""

import contextlib
import errno
import hashlib
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...hostfs.safe_dir import AtomicFile, FileStat, SafeDir, mode_for_guest_file
from ...hostfs.transaction import Backup
from ...planning import SyncedVolume
from ...text import some_of
from .client import GuestChange, GuestSyncClient, batches
from .reconcile import FOLDER, UNKNOWN, Baseline


@dataclass
class SyncBudget:
    """One for each sandbox."""

    replaced: Path
    limit: int = 0
    added: int = 0
    """What the guest's changes have added to the host's disk."""

    @property
    def room(self) -> int:
        return max(0, self.limit - self.added)


@dataclass
class SyncReport:
    """Of one round. The keys are what happened, and the values the paths."""

    events: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    unsynced: int = 0
    """Bytes that stay in the volume."""
    is_behind: bool = False
    """Whether the host failed to take some of the guest's work."""
    has_saved: bool = False

    def notices(self, previous: "SyncReport") -> list[str]:
        """Return a notice for each event that has a path which the previous round did not report for it."""
        lines = [
            f"{event}: {some_of(paths)}."
            for event, paths in self.events.items()
            if not set(paths).issubset(previous.events.get(event, ()))
        ]
        return lines[:10]


@dataclass
class SyncPass:
    synced: SyncedVolume
    base: dict[str, Baseline]
    tree: SafeDir
    far: GuestSyncClient
    here: dict[str, FileStat]
    there: dict[str, FileStat]
    account: SyncBudget
    report: SyncReport
    is_stale: bool = False
    """Whether the host has changed something since it was listed, so that another pass is needed."""

    def then(self, path: str) -> Baseline:
        return self.base.get(path, Baseline())

    def agree(self, path: str, agreed: Baseline) -> None:
        if agreed.here or agreed.there:
            self.base[path] = agreed
        else:
            self.base.pop(path, None)

    def failed(self, path: str, why: str) -> None:
        self.report.events[f"Could not be synced ({why})"].append(path)


_CHUNK = 256 * 1024
_TICK = 0.012


class _Reading:
    """One file's bytes, as they are asked for."""

    def __init__(self, round: SyncPass, path: str, stamp: FileStat) -> None:
        self.digest: str | None = None
        """Set once it has been read to its end."""
        self._round, self._path, self._stamp = round, path, stamp

    def __iter__(self) -> Iterator[bytes]:
        # The clock moves in steps, and a write within this one would leave the stamp as it is.
        time.sleep(max(0, min(_TICK, self._stamp.changed / 1e9 + _TICK - time.time())))
        digest, left = hashlib.sha256(), self._stamp.size
        with contextlib.suppress(OSError), self._round.tree.open(self._path) as file:
            while left and (chunk := file.read(min(left, _CHUNK))):
                left -= len(chunk)
                digest.update(chunk)
                yield chunk
            self.digest = digest.hexdigest()


def push(round: SyncPass, paths: Sequence[str]) -> None:
    removals, additions = [], []
    for path in sorted(paths):
        mine, theirs = round.here.get(path), round.there.get(path)
        if theirs and (not mine or FOLDER in (mine, theirs)):
            removals.append(GuestChange("remove", path, theirs))
            theirs = None
        try:
            additions += _addition(round, path, mine, theirs) if mine else []
        except FileNotFoundError:
            pass
        except OSError as error:
            round.failed(path, error.strerror or "")
    for changes in batches([*reversed(removals), *additions]):
        for change, outcome in zip(changes, round.far.change(round.synced.agent_path, changes), strict=True):
            if outcome.error:
                round.failed(change.path, outcome.error)
            elif change.kind == "remove":
                # A folder that still holds something stays there, and comes back only if that does.
                stays = outcome.changed and change.expected == FOLDER and change.path not in round.here
                if stays or not outcome.changed:
                    round.agree(change.path, Baseline(None, FOLDER if stays else None))
            elif outcome.stamp:
                digest = change.chunks.digest if isinstance(change.chunks, _Reading) else None
                mine = UNKNOWN if change.kind == "file" and not digest else round.here[change.path]
                round.agree(change.path, Baseline(mine, outcome.stamp, digest))


def _addition(round: SyncPass, path: str, mine: FileStat, theirs: FileStat | None) -> list[GuestChange]:
    if mine == FOLDER:
        return [GuestChange("folder", path)]
    if mine.is_symlink:
        return [GuestChange("link", path, theirs, round.tree.read_symlink(path))]
    then = round.then(path)
    round.tree.open(path).close()  # one that cannot be read must not arrive empty
    is_alike = (
        theirs and theirs == then.there and (theirs.size, theirs.is_executable) == (mine.size, mine.is_executable)
    )
    if is_alike and round.tree.digest(path, mine) == then.digest:
        round.agree(path, then._replace(here=mine))
        return []
    return [GuestChange("file", path, theirs, like=mine, chunks=_Reading(round, path, mine))]


OVER_LIMIT = "These would take more than `disk` in sandbox.toml allows, so they stay in the sandbox"
_LEAST_SIZE = 1024
_JUST_BEFORE = 20_000_000
_RACES = (errno.EEXIST, errno.EBUSY, errno.ENOENT)


def pull(round: SyncPass, paths: Sequence[str]) -> None:
    saved, files = Backup(round.account.replaced), []
    for path in sorted(paths, reverse=True):
        mine, theirs = round.here.get(path), round.there.get(path)
        if mine and (not theirs or FOLDER in (mine, theirs)):
            with _reporting(round, path):
                _remove(round, path, saved)
    room = round.account.room
    for path in sorted(path for path in paths if path in round.there):
        if (growth := _size(round.there[path]) - _size(round.here.get(path))) > room:
            _refuse(round, path, growth)
            continue
        room -= max(growth, 0)
        if round.there[path] != FOLDER:
            files.append(path)
            continue
        with _reporting(round, path):
            round.tree.make_folder(path)
            round.account.added += _LEAST_SIZE
            round.agree(path, Baseline(FOLDER, FOLDER))
    for batch in batches(files):
        round.far.ask_for(round.synced.agent_path, batch)
        for path in batch:
            with _reporting(round, path):
                _receive(round, path, saved)


class _Arrival:
    """Takes all of a file's bytes, even once it cannot keep them, so that the channel stays in step."""

    def __init__(self, round: SyncPass, path: str, stack: contextlib.ExitStack) -> None:
        mine, theirs = round.here.get(path), round.there[path]
        self.size, self.most = 0, round.account.room + _size(mine)
        # In the past, so that any later write gives it another stamp.
        self.modified = min(theirs.modified, time.time_ns() - _JUST_BEFORE)
        self.draft: AtomicFile | OSError
        try:
            self.draft = round.tree.atomic_file(path, mode_for_guest_file(mine, theirs), self.modified)
            stack.callback(self.draft.close)
        except OSError as error:
            self.draft = error

    def write(self, data: bytes) -> None:
        self.size += len(data)
        try:
            if isinstance(self.draft, AtomicFile) and self.size <= self.most:
                self.draft.write(data)
        except OSError as error:
            self.draft = error


def _receive(round: SyncPass, path: str, saved: Backup) -> None:
    mine, theirs, then = round.here.get(path), round.there[path], round.then(path)
    with contextlib.ExitStack() as stack:
        arrival = _Arrival(round, path, stack)
        outcome = round.far.receive(arrival.write, max(round.account.limit, theirs.size))
        if isinstance(arrival.draft, OSError):
            raise arrival.draft
        if outcome.error:
            round.failed(path, outcome.error)
        elif arrival.size > arrival.most:
            _refuse(round, path, arrival.size - _size(mine))
        elif outcome.stamp:
            read = outcome.stamp if outcome.stamp.mode == theirs.mode else UNKNOWN
            if (
                mine
                and mine == then.here
                and (outcome.digest, theirs.is_executable) == (then.digest, mine.is_executable)
            ):
                round.agree(path, then._replace(there=read))
                return
            _keep(round, path, saved)
            written = arrival.draft.commit(mine)
            round.account.added += _size(written) - _size(mine)
            is_ours = written.size == arrival.size and written.modified <= arrival.modified
            round.agree(path, Baseline(written if is_ours else UNKNOWN, read, outcome.digest, by_guest=is_ours))


def _remove(round: SyncPass, path: str, saved: Backup) -> None:
    mine = round.here[path]
    if mine == FOLDER:
        round.tree.remove_if_empty(path)
        if round.tree.stat(path):  # it holds what is new, or not synced
            if path not in round.there:
                round.agree(path, Baseline(FOLDER, None))
            return
    else:
        _keep(round, path, saved)
        if round.tree.stat(path) != mine:
            return
        round.tree.remove(path)
    del round.here[path]
    round.account.added -= _size(mine)
    round.agree(path, Baseline())


def _keep(round: SyncPass, path: str, saved: Backup) -> None:
    """Not the guest's own earlier versions, or a growing log would fill the disk with them."""
    mine, then = round.here.get(path), round.then(path)
    if mine and round.synced.keeps_replaced and not (then.by_guest and then.here == mine):
        saved.save(round.tree, path, mine)
        round.report.has_saved = True


def _refuse(round: SyncPass, path: str, growth: int) -> None:
    round.report.events[OVER_LIMIT].append(path)
    round.report.unsynced += growth
    round.report.is_behind |= round.synced.is_lasting  # or the only copy would go with the volume


@contextlib.contextmanager
def _reporting(round: SyncPass, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        with contextlib.suppress(OSError):
            now, listed = round.tree.stat(path), round.here.get(path)
            if error.errno in _RACES and now != listed and (not now or now.is_file or now.is_symlink):
                round.is_stale = True  # the host wrote it meanwhile
                return
        round.failed(path, error.strerror or "")
        round.report.is_behind = True


def _size(stamp: FileStat | None) -> int:
    return max(stamp.size, _LEAST_SIZE) if stamp else 0
