"""Making paths on the host what they are in the volume. Nothing is touched unless it is still as it was listed."""

import contextlib
import errno
import time
from collections.abc import Iterator, Sequence

from ...hostfs import settle
from ...hostfs.replaced import Saved
from ...hostfs.tree import Draft, Stamp
from .decide import FOLDER, UNKNOWN, Agreed
from .far import batches
from .round import Round

OVER_LIMIT = "These would take more than `disk` in sandbox.toml allows, so they stay in the sandbox"
_LEAST_SIZE = 1024
_JUST_BEFORE = 20_000_000
_RACES = (errno.EEXIST, errno.EBUSY, errno.ENOENT)


def pull(round: Round, paths: Sequence[str]) -> None:
    saved, files = Saved(round.account.replaced), []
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
            round.agree(path, Agreed(FOLDER, FOLDER))
    for batch in batches(files):
        round.far.ask_for(round.synced.door, batch)
        for path in batch:
            with _reporting(round, path):
                _receive(round, path, saved)


class _Arrival:
    """Takes all of a file's bytes, even once it cannot keep them, so that the channel stays in step."""

    def __init__(self, round: Round, path: str, stack: contextlib.ExitStack) -> None:
        mine, theirs = round.here.get(path), round.there[path]
        self.size, self.most = 0, round.account.room + _size(mine)
        # In the past, so that any later write gives it another stamp.
        self.modified = min(theirs.modified, time.time_ns() - _JUST_BEFORE)
        self.draft: Draft | OSError
        try:
            self.draft = round.tree.draft(path, settle.mode_for(mine, theirs), self.modified)
            stack.callback(self.draft.close)
        except OSError as error:
            self.draft = error

    def write(self, data: bytes) -> None:
        self.size += len(data)
        try:
            if isinstance(self.draft, Draft) and self.size <= self.most:
                self.draft.write(data)
        except OSError as error:
            self.draft = error


def _receive(round: Round, path: str, saved: Saved) -> None:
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
            if mine and mine == then.here and (outcome.digest, theirs.is_program) == (then.digest, mine.is_program):
                round.agree(path, then._replace(there=read))
                return
            _keep(round, path, saved)
            written = arrival.draft.place(mine)
            round.account.added += _size(written) - _size(mine)
            is_ours = written.size == arrival.size and written.modified <= arrival.modified
            round.agree(path, Agreed(written if is_ours else UNKNOWN, read, outcome.digest, by_guest=is_ours))


def _remove(round: Round, path: str, saved: Saved) -> None:
    mine = round.here[path]
    if mine == FOLDER:
        round.tree.remove_if_empty(path)
        if round.tree.stamp(path):  # it holds what is new, or not synced
            if path not in round.there:
                round.agree(path, Agreed(FOLDER, None))
            return
    else:
        _keep(round, path, saved)
        if round.tree.stamp(path) != mine:
            return
        round.tree.remove(path)
    del round.here[path]
    round.account.added -= _size(mine)
    round.agree(path, Agreed())


def _keep(round: Round, path: str, saved: Saved) -> None:
    """Not the guest's own earlier versions, or a growing log would fill the disk with them."""
    mine, then = round.here.get(path), round.then(path)
    if mine and round.synced.keeps_replaced and not (then.by_guest and then.here == mine):
        saved.keep(round.tree, path, mine)
        round.report.has_saved = True


def _refuse(round: Round, path: str, growth: int) -> None:
    round.report.events[OVER_LIMIT].append(path)
    round.report.unsynced += growth
    round.report.is_behind |= round.synced.is_lasting  # or the only copy would go with the volume


@contextlib.contextmanager
def _reporting(round: Round, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        with contextlib.suppress(OSError):
            now, listed = round.tree.stamp(path), round.here.get(path)
            if error.errno in _RACES and now != listed and (not now or now.is_file or now.is_link):
                round.is_stale = True  # the host wrote it meanwhile
                return
        round.failed(path, error.strerror or "")
        round.report.is_behind = True


def _size(stamp: Stamp | None) -> int:
    return max(stamp.size, _LEAST_SIZE) if stamp else 0
