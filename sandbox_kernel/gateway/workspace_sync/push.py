"""Making paths in the volume what they are on the host."""

import contextlib
import hashlib
import time
from collections.abc import Iterator, Sequence

from ...hostfs.tree import Stamp
from .decide import FOLDER, UNKNOWN, Agreed
from .far import Change, batches
from .round import Round

_CHUNK = 256 * 1024
_TICK = 0.012


class _Reading:
    """One file's bytes, as they are asked for."""

    def __init__(self, round: Round, path: str, stamp: Stamp) -> None:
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


def push(round: Round, paths: Sequence[str]) -> None:
    removals, additions = [], []
    for path in sorted(paths):
        mine, theirs = round.here.get(path), round.there.get(path)
        if theirs and (not mine or FOLDER in (mine, theirs)):
            removals.append(Change("remove", path, theirs))
            theirs = None
        try:
            additions += _addition(round, path, mine, theirs) if mine else []
        except FileNotFoundError:
            pass
        except OSError as error:
            round.failed(path, error.strerror or "")
    for changes in batches([*reversed(removals), *additions]):
        for change, outcome in zip(changes, round.far.change(round.synced.door, changes), strict=True):
            if outcome.error:
                round.failed(change.path, outcome.error)
            elif change.kind == "remove":
                # A folder that still holds something stays there, and comes back only if that does.
                stays = outcome.changed and change.expected == FOLDER and change.path not in round.here
                if stays or not outcome.changed:
                    round.agree(change.path, Agreed(None, FOLDER if stays else None))
            elif outcome.stamp:
                digest = change.chunks.digest if isinstance(change.chunks, _Reading) else None
                mine = UNKNOWN if change.kind == "file" and not digest else round.here[change.path]
                round.agree(change.path, Agreed(mine, outcome.stamp, digest))


def _addition(round: Round, path: str, mine: Stamp, theirs: Stamp | None) -> list[Change]:
    if mine == FOLDER:
        return [Change("folder", path)]
    if mine.is_link:
        return [Change("link", path, theirs, round.tree.link_text(path))]
    then = round.then(path)
    round.tree.open(path).close()  # one that cannot be read must not arrive empty
    is_alike = theirs and theirs == then.there and (theirs.size, theirs.is_program) == (mine.size, mine.is_program)
    if is_alike and round.tree.digest(path, mine) == then.digest:
        round.agree(path, then._replace(here=mine))
        return []
    return [Change("file", path, theirs, like=mine, chunks=_Reading(round, path, mine))]
