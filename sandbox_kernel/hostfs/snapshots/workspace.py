"""Putting a saved workspace back."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from ...policy.folders import NEVER_COPIED
from ...policy.hooks import ENVIRONMENT_MARKS, is_in_hook, is_unprotected
from ..settle import mode_for
from ..transaction import Transaction
from ..tree import Stamp, Tree
from .blobs import Blobs
from .manifest import Entry, Manifest
from .unpack import stored


@dataclass(frozen=True)
class Place:
    """The folder on the host that a guest has as its workspace."""

    path: str
    inode: tuple[int, int]
    skipped: frozenset[str]
    """Paths in it that are hidden, protected, or mounted from elsewhere. They are neither saved nor written."""
    is_users: bool
    """Whether it is the user's folder itself, where only regular files that the host does not run are changed."""
    unprotect: tuple[str, ...] = ()

    def skips(self, path: str) -> bool:
        return path in self.skipped or path.rpartition("/")[2] in NEVER_COPIED

    def open(self) -> Tree:
        tree = Tree(self.path)
        if tree.inode != self.inode:
            tree.close()
            raise OSError(f"another folder has taken the place of {self.path}")
        return tree


def restore(
    blobs: Blobs, wanted: Manifest, place: Place, change: Transaction, only: Collection[str] | None = None
) -> list[str]:
    """Make the folder what the manifest says, or `only` these paths. Returns those that may not be changed."""
    tree = change.tree
    present, unreadable = tree.listing(place.skips)
    if unreadable:
        raise PermissionError(f"{place.path}/{unreadable[0]} cannot be read")
    is_held = _holding(place, {*present, *wanted}, [path for path, there in present.items() if there.is_link])
    paths = sorted({*present, *wanted} if only is None else only)
    differing = [path for path in paths if not _is_same(tree, path, present.get(path), wanted.get(path))]
    held = {path for path in differing if is_held(path, wanted.get(path))}
    differing = [path for path in differing if path not in held]
    for path in reversed(differing):
        there, entry = present.get(path), wanted.get(path)
        if there and (there.is_folder or not entry or entry.kind == "folder"):
            change.announce(path, present.pop(path), None)
            tree.remove_if_empty(path) if there.is_folder else tree.remove(path)
    for path in differing:
        if entry := wanted.get(path):
            if entry.kind != "folder" and (there := tree.stamp(path)) and there.is_folder:
                held.add(path)  # it still has something that is not ours to remove
            else:
                _write(blobs, path, present.get(path), entry, place, change)
    return sorted(held)


def _write(blobs: Blobs, path: str, there: Stamp | None, entry: Entry, place: Place, change: Transaction) -> None:
    change.announce(path, there, (entry.size, entry.modified))
    if entry.kind == "folder":
        change.tree.make_folder(path)
    elif entry.kind == "link":
        change.tree.link(path, entry.content, entry.modified)
    else:
        stored(blobs, entry)
        mode = mode_for(there, Stamp(0o100000 | entry.mode, 0, 0, 0)) if place.is_users else entry.mode
        draft = change.tree.draft(path, mode, entry.modified)
        try:
            with open(blobs.object(entry.content), "rb") as content:
                draft.copy(content, entry.size)
            draft.place(there)
        finally:
            draft.close()


def _is_same(tree: Tree, path: str, there: Stamp | None, entry: Entry | None) -> bool:
    if not (there and entry):
        return not entry and not (there and (there.is_file or there.is_link or there.is_folder))
    if entry.kind == "file":
        is_alike = there.is_file and (there.size, there.is_program) == (entry.size, bool(entry.mode & 0o100))
        return is_alike and tree.digest(path, there) == entry.content
    return there.is_folder if entry.kind == "folder" else there.is_link and tree.link_text(path) == entry.content


def _holding(place: Place, paths: Collection[str], links: Collection[str]) -> Callable[[str, Entry | None], bool]:
    parts = (path.rpartition("/") for path in paths)
    environments = tuple(f"{folder}/" for folder, _, name in parts if folder and name in ENVIRONMENT_MARKS)
    skipped = tuple(f"{path}/" for path in (*place.skipped, *(links if place.is_users else ())))

    def is_held(path: str, entry: Entry | None) -> bool:
        if f"{path}/".startswith(skipped):
            return True
        is_run = (is_in_hook(path) or f"{path}/".startswith(environments)) and not is_unprotected(path, place.unprotect)
        return place.is_users and (is_run or bool(entry and entry.kind == "link"))

    return is_held
