"""Laying a read-only folder under a writable one with links, which every engine can follow.

An overlay would need a recent bubblewrap, and could serve only one sandbox at a time.
"""

import contextlib
import os
from collections.abc import Callable
from fnmatch import fnmatchcase

from ..policy.caches import Store
from ..policy.folders import within
from .tree import Stamp, Tree

_SMALL = 4096
"""A file up to this size is copied. Tools rewrite their indexes in place, and replace all else by renaming."""
_UNFINISHED = (".lock", ".locks", ".incomplete", ".partial", ".tmp")


def lay(store: Store, source: str, shown_at: str, layer: Tree, top: str) -> None:
    """Give `top` in the layer all that it lacks of `source`, which the guest sees at `shown_at`.

    What a guest has written there stays, unless the source has a newer small file of that name.
    """
    with Tree(source) as tree:
        found, _ = tree.listing(_skipping(store))
        if not _is_news(layer, note := f".{store.name}.laid", found):
            return
        for path, stamp in found.items():
            with contextlib.suppress(OSError):  # the guest may have put anything in the way
                own = layer.stamp(place := f"{top}/{path}")
                if stamp.is_folder and not _matches(path, store.whole):
                    layer.make_folder(place)
                elif stamp.is_file and stamp.size <= _SMALL:
                    if own is None or own.modified < stamp.modified:
                        _copy(tree, path, stamp, layer, place, own)
                elif own is None:
                    layer.link(place, _link_text(tree, path, stamp, shown_at), stamp.modified)
        with contextlib.suppress(OSError):
            layer.link(note, _summary(found), 0)


def _skipping(store: Store) -> Callable[[str], bool]:
    def skip(path: str) -> bool:
        first, parent = path.partition("/")[0], path.rpartition("/")[0]
        is_wanted = _matches(first, store.only) and first not in store.hidden
        return not is_wanted or path.endswith(_UNFINISHED) or _matches(parent, store.whole)

    return skip


def _matches(path: str, patterns: tuple[str, ...]) -> bool:
    return any(path.count("/") == pattern.count("/") and fnmatchcase(path, pattern) for pattern in patterns)


def _summary(found: dict[str, Stamp]) -> str:
    return f"{len(found)} {max((stamp.changed for stamp in found.values()), default=0)}"


def _is_news(layer: Tree, note: str, found: dict[str, Stamp]) -> bool:
    try:
        return layer.link_text(note) != _summary(found)
    except OSError:
        return True


def _link_text(tree: Tree, path: str, stamp: Stamp, shown_at: str) -> str:
    """A relative link stays as it is, so that it leads to the layer's own file where there is one."""
    if not stamp.is_link:
        return f"{shown_at}/{path}"
    text = tree.link_text(path)
    return shown_at + text.removeprefix(tree.path) if os.path.isabs(text) and within(text, tree.path) else text


def _copy(tree: Tree, path: str, stamp: Stamp, layer: Tree, place: str, own: Stamp | None) -> None:
    with tree.open(path) as file, contextlib.closing(layer.draft(place, stamp.mode | 0o600, stamp.modified)) as draft:
        draft.write(file.read(_SMALL))
        draft.place(own)
