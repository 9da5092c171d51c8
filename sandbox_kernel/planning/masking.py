"""The credential files in a sandbox's shared folders, and the stand-ins that its code sees instead.

A stand-in is a masked copy of one file, kept in the sandbox's own folder on the host. These rules hold:

- It is mounted read-only over the real file, or synced in its place. So the code can neither read the real values nor
  write placeholders over them.
- It is rewritten in place, so that a running box sees a change at once.
- A file that has had a stand-in keeps it for as long as the sandbox lives.
"""

import contextlib
import hashlib
import logging
import os
import stat
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..api.paths import digest
from ..errors import SandboxError
from ..hostfs import credentials
from ..hostfs.search import Findings, FolderSearch, Version, shared_search, version_of
from ..hostfs.workspace_copy import WorkspaceCopy
from ..policy import credential_files
from ..policy.autorun_files import is_shown_whole
from ..policy.credential_files import CredentialKind, kind_of
from ..policy.dotenv import Key, Masked
from ..policy.folders import NEVER_COPIED, within, within_any
from ..policy.secrets import PLACEHOLDER_PREFIX
from ..store.saved_policy import CredentialChoice, KeyRecords
from ..text import printable
from .pins import PinnedPath, inode_at

log = logging.getLogger(__name__)

_MAX_FILES = 1000
"""The most masked files. Each is held open, and the code can create any number of them."""


@dataclass(frozen=True)
class SharedFolder:
    """A folder or a single file of the user's, and how a box shows it."""

    real: str
    """The path on the host."""
    places: tuple[str, ...]
    """The paths in the box."""
    writable: bool
    """True if the code writes the real folder itself."""
    mounted_apart: tuple[str, ...] = ()
    """The folders inside this one that have mounts of their own."""
    protected: tuple[str, ...] = ()
    """The read-only paths inside. In a private copy, those folders are mounted from the real one."""
    copy: Path | None = None
    """The folder that holds the private copy, if the box gets one instead."""

    def holds(self, path: str) -> bool:
        """Return True if a path is in this folder, and not in one that is mounted apart."""
        return within(path, self.real) and not within_any(path, self.mounted_apart)

    def name_of(self, path: str) -> str:
        """Return a path relative to this folder, or the file's own name if a single file is shared."""
        return os.path.relpath(path, self.real) if path != self.real else os.path.basename(path)

    def moved(self, relocate: Callable[[str], str]) -> "SharedFolder":
        """Return this folder with each of its host paths mapped by `relocate`."""
        return replace(
            self,
            real=relocate(self.real),
            mounted_apart=tuple(map(relocate, self.mounted_apart)),
            protected=tuple(map(relocate, self.protected)),
            copy=Path(relocate(f"{self.copy}/files")).parent if self.copy else None,
        )

    def is_protected(self, path: str) -> bool:
        return within_any(path, self.protected)


@dataclass(frozen=True)
class StandInMount:
    """The places where one stand-in is mounted."""

    real: str
    """The real file on the host."""
    file: str
    """The host file that the stand-in covers: the real file, or its counterpart in a private copy."""
    targets: tuple[str, ...]
    """The paths in the box."""
    stand_in: str

    def moved(self, relocate: Callable[[str], str]) -> "StandInMount":
        return replace(self, real=relocate(self.real), file=relocate(self.file))


@dataclass
class MaskedFile:
    """A file that has a stand-in, or has had one."""

    path: str
    name: str
    """The name that the user sees: the path from the top of the workspace, or else the full path."""
    kind: CredentialKind
    stand_in: str
    first_name: str
    """The name when the file was first masked. Placeholders derive from it, so they survive a move of the folder."""
    keys: Sequence[Key] = ()
    is_needed: bool = False
    """False once the file has gone, holds no credentials, or is in `unprotect`. The stand-in then has the real
    content."""
    content: bytes | None = field(default=None, repr=False)
    pin: PinnedPath | None = None
    """A hold on the file, by which it is found again after it or its folder has been renamed."""


class MaskedFiles:
    """All masked files of one sandbox, for its whole life. The methods block, and any thread may call them."""

    def __init__(self, folder: Path, records: KeyRecords) -> None:
        self.records = records
        self.files: Mapping[str, MaskedFile] = {}
        self.choices: Mapping[str, CredentialChoice] = {}
        self.changes = 0
        """A counter that grows whenever the files or their keys change."""
        self.notes: list[str] = []
        self.on_change: Callable[[], object] = lambda: None
        self.on_note: Callable[[str], object] = lambda text: None
        self.is_code_running: Callable[[], bool] = lambda: False
        """Returns True if sandboxed code has run since the last refresh."""
        self._folder = folder
        self._lock = threading.RLock()
        self._shared: Sequence[SharedFolder] = ()
        self._unprotect: Sequence[str] = ()
        self._workspace = ""
        self._profile = ""
        self._searches: dict[str, FolderSearch] = {}
        self._inodes: dict[str, tuple[int, int] | None] = {}
        self._findings: dict[str, Findings] = {}
        self._remembered: dict[str, dict[str, CredentialKind]] = {}
        self._candidates: dict[str, CredentialKind] = {}
        self._versions: dict[str, Version] = {}
        self._records_version: Version = None
        self._occupied: dict[str, Version] = {}
        """The files of a private copy that cannot get a stand-in, because the code's change to them waits for
        review."""
        self._renamed: set[str] = set()
        """The new paths of masked files that were renamed. Such a file never counts as the code's own."""
        self._written_by_code: dict[str, int] = {}
        """The change time of each file that holds the code's own credentials, which need no hiding."""

    @property
    def needed(self) -> list[MaskedFile]:
        """The files that are masked at present."""
        return [file for file in self.files.values() if file.is_needed]

    def configure(self, shared: Sequence[SharedFolder], unprotect: Sequence[str], workspace: str, profile: str) -> None:
        """Take the folders and settings of a new plan, and examine every file again."""
        with self._lock:
            self._unprotect = unprotect
            self._profile = profile
            self._written_by_code = {}
            self._start_over(shared, workspace)

    def follow_move(self, relocate: Callable[[str], str], workspace: str) -> None:
        """Keep the same stand-ins after the host has moved the shared folders. `relocate` maps each old path."""
        with self._lock:
            self._workspace = workspace
            self.files = {
                relocate(path): replace(file, path=relocate(path), name=self._name(relocate(path)))
                for path, file in self.files.items()
            }
            self._written_by_code = {relocate(path): changed for path, changed in self._written_by_code.items()}
            self._start_over([shared.moved(relocate) for shared in self._shared], workspace)

    def _start_over(self, shared: Sequence[SharedFolder], workspace: str) -> None:
        self._shared = shared
        self._workspace = workspace
        self._searches = {each.real: shared_search(each.real) for each in shared if os.path.isdir(each.real)}
        self._inodes = {top: inode_at(top) for top in self._searches}
        self._findings = {}
        self._versions = {}
        self._records_version = object()
        self._candidates = {each.real: kind for each in shared if (kind := kind_of(each.real))}
        self._candidates |= {path: file.kind for path, file in self.files.items()}
        for file in self.files.values():
            file.content = None  # a reset may have removed its stand-in
        self._refresh(is_start=True)

    def is_current(self) -> bool:
        """Return True if `refresh` would find nothing new. This is quick, and returns False during a refresh."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            return (
                all(search.is_current(self._findings[top]) for top, search in self._searches.items())
                and all(version_of(path) == version for path, version in self._versions.items())
                and all(version_of(path) == version for path, version in self._occupied.items())
                and (not self.files or version_of(str(self.records.path)) == self._records_version)
            )
        finally:
            self._lock.release()

    def refresh(self, is_quick: bool = True) -> None:
        """Find new credential files, and bring every stand-in up to date with its file and the user's choices."""
        with self._lock:
            self._refresh(is_start=False, is_quick=is_quick)

    def mark_written_by_guest(self, path: str, changed: int) -> None:
        """Record that the code wrote all of this file, which has that change time. It is then shown as it is."""
        with self._lock:
            self._written_by_code[path] = changed
            self._versions[path] = object()

    def covers_folder(self, path: str, inode: int) -> bool:
        """Return True if the folder with this path and inode is shared, lies in a shared one, or is a private copy."""
        with self._lock:
            tops = (*self._inodes, *(f"{shared.copy}/files" for shared in self._shared if shared.copy))
            found = inode_at(path)
            return found is not None and found[1] == inode and within_any(path, tops)

    def stand_in_mounts(self, *only: SharedFolder) -> list[StandInMount]:
        """List where each stand-in must go. In a private copy, this creates the empty files that they cover."""
        with self._lock:
            return [mount for shared in only or self._shared for mount in self._mounts_in(shared)]

    def _mounts_in(self, shared: SharedFolder) -> Iterator[StandInMount]:
        files = [file for file in self.needed if shared.holds(file.path)]
        in_copy = {file.path for file in files if shared.copy and not shared.is_protected(file.path)}
        left_out: list[str] = []
        if shared.copy and in_copy and inode_at(shared.real) == self._inodes.get(shared.real):
            names = [name for name in map(shared.name_of, in_copy) if not set(name.split("/")) & set(NEVER_COPIED)]
            with WorkspaceCopy.open(shared.copy, shared.real) as copy:
                left_out = list(filter(copy.exclude_file, names))
            for name in set(names) - set(left_out):
                self._occupied[f"{shared.copy}/files/{name}"] = version_of(f"{shared.copy}/files/{name}")
        for file in files:
            below = file.path.removeprefix(shared.real)
            targets = tuple(place + below for place in shared.places)
            if file.path not in in_copy:
                yield StandInMount(file.path, file.path, targets, file.stand_in)
            elif shared.name_of(file.path) in left_out:
                yield StandInMount(file.path, f"{shared.copy}/files{below}", targets, file.stand_in)

    def _refresh(self, is_start: bool, is_quick: bool = True) -> None:
        changes = self.changes
        # If a shared folder was moved or replaced, the box still has the old one. Leave it until a plan follows it.
        moved_away = [top for top, inode in self._inodes.items() if inode_at(top) != inode]
        if self._workspace in moved_away:
            return
        self._read_records()
        if any(version_of(path) != version for path, version in self._occupied.items()):
            self._occupied = {}
            self.changes += 1
        for top, search in self._searches.items():
            if top not in moved_away and (found := search.run(is_quick)) is not self._findings.get(top):
                self._findings[top] = found
                self._add_candidates((path, kind_of(path)) for path in found.credentials)
                self._drop_candidates(top, set(found.credentials))
        examined = {path for path in self._candidates if within_any(path, moved_away)}
        # Examining a symlink or a hard link can add more candidates.
        while pending := [path for path in self._candidates if path not in examined]:
            examined.update(pending)
            self._follow_hard_links([path for path in pending if self._examine(path, is_start)])
        if not moved_away:
            self._remember_files()
        if self.changes != changes:
            self.on_change()

    def _add_candidates(self, found: Iterable[tuple[str, CredentialKind | None]]) -> None:
        """Add files to examine. A file keeps its first kind, or the code could make a symlink that hides less of it."""
        for path, kind in found:
            if kind and self._folder_holding(path):
                self._candidates.setdefault(path, kind_of(path) or kind)

    def _drop_candidates(self, top: str, listed: set[str]) -> None:
        """Forget the files that have gone and never had a stand-in."""
        for path, version in list(self._versions.items()):
            if version is None and within(path, top) and path not in listed and path not in self.files:
                self._candidates.pop(path, None)
                del self._versions[path]

    def _folder_holding(self, path: str) -> SharedFolder | None:
        return next((shared for shared in self._shared if shared.holds(path)), None)

    def _read_records(self) -> None:
        """Load the user's choices for keys, if they have changed.

        If they cannot be read, no key is bound or revealed.
        """
        if (version := version_of(str(self.records.path))) == self._records_version:
            return
        self._records_version = version
        choices: Mapping[str, CredentialChoice] = {}
        with self._noting_record_errors():
            self._remembered = {top: self.records.files(top) for top in self._searches}
            choices = self.records.choices(self._workspace, self._profile)
        for top, files in self._remembered.items():
            self._add_candidates((f"{top}/{name}", kind) for name, kind in files.items())
        if choices != self.choices:
            self.choices = choices
            self._versions = dict.fromkeys(self._versions, object())
            self.changes += 1

    def _remember_files(self) -> None:
        """Store which files are masked, so that later sandboxes mask them even where no search goes."""
        for shared in self._shared:
            if (known := self._remembered.get(shared.real)) is None:
                continue
            current = {shared.name_of(file.path): file.kind for file in self.needed if shared.holds(file.path)}
            added = {name: kind for name, kind in current.items() if name not in known}
            gone = [name for name in known if name not in current and _has_gone(f"{shared.real}/{name}")]
            if added or gone:
                self._remembered[shared.real] = {
                    name: kind for name, kind in (known | current).items() if name not in gone
                }
                with self._noting_record_errors():
                    self.records.update_files(shared.real, added, gone)

    @contextlib.contextmanager
    def _noting_record_errors(self) -> Iterator[None]:
        try:
            yield
        except SandboxError as error:
            self._note(f"What you chose for this folder's keys is not available. {error.message} {error.hint}")

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes = [*self.notes[-9:], text]
            self.on_note(text)

    def _examine(self, path: str, is_start: bool) -> bool:
        """Bring one file's stand-in up to date. Return True if the file has changed, and needs one."""
        version = version_of(path)
        if path in self._versions and version == self._versions[path]:
            return False
        kind = self._candidates[path]
        shared = self._folder_holding(path)
        data = b""
        masked = None
        self._follow_rename(path)
        with contextlib.suppress(OSError):
            found = os.lstat(path)
            if stat.S_ISLNK(found.st_mode):
                self._add_candidates([(os.path.realpath(path), kind)])
            elif shared and stat.S_ISREG(found.st_mode):
                data, masked = self._read(path, kind, shared)
                if masked and self._is_written_by_code(path, found, shared, is_start):
                    masked = None
        if masked or path in self.files:
            self._update(path, data, masked)
        self._versions[path] = version
        return masked is not None

    def _read(self, path: str, kind: CredentialKind, shared: SharedFolder) -> tuple[bytes, Masked | None]:
        """Return a file's content, and its masked form if it needs one."""

        def placeholder(name: str, number: int) -> str:
            # A placeholder is the same in every sandbox, so that a saved variable that holds one keeps working.
            file_name = self.files[path].first_name if path in self.files else self._name(path)
            seed = os.fsencode(f"{file_name}\0{name}\0{number}")
            return PLACEHOLDER_PREFIX + hashlib.sha256(seed).hexdigest()[:32]

        try:
            data = credentials.read(path)
        except PermissionError:  # hide it anyway, since the code could change its mode
            return b"", Masked(credential_files.NOTICE, [], True)
        if is_shown_whole(shared.name_of(path), self._unprotect):
            return data, None
        return data, credential_files.mask(
            kind, data, placeholder, lambda name: self.choices.get(name) == CredentialChoice(None)
        )

    def _is_written_by_code(self, path: str, found: os.stat_result, shared: SharedFolder, is_start: bool) -> bool:
        """Return True if the code made this file, such as a private key for a test, and so must be able to read it.

        No file says who wrote it. A .env always counts as the user's, since a placeholder there does little harm.
        """
        if self._written_by_code.get(path) == found.st_ctime_ns:
            return True
        is_dotenv = self._candidates[path] in (CredentialKind.DOTENV, CredentialKind.TEMPLATE)
        was_masked = path in self.files or path in self._renamed
        if is_start or is_dotenv or was_masked or not shared.writable or shared.is_protected(path):
            return False
        if not self.is_code_running():
            return False
        self._written_by_code[path] = found.st_ctime_ns
        log.debug("Not masking %r, which was written while code ran", path)
        self._note(
            f"{self._name(path)} holds credentials. It was written while code ran, so it is taken to be that code's "
            "own, and can be read until the kernel restarts. After that it is hidden."
        )
        return True

    def _name(self, path: str) -> str:
        return path.removeprefix(f"{self._workspace}/")

    def _update(self, path: str, data: bytes, masked: Masked | None) -> None:
        """Write a file's stand-in, and record the file. With no `masked`, the stand-in gets the real content."""
        if masked and path not in self.files and len(self.files) >= _MAX_FILES and len(self.needed) >= _MAX_FILES:
            raise SandboxError(
                "too_large",
                printable(f"The shared folders have more than {_MAX_FILES:,} files with credentials, such as {path}."),
                "Move them elsewhere, or if they are harmless, list their folder in `unprotect` in sandbox.toml.",
            )
        stand_in = os.path.join(os.path.realpath(self._folder), digest(path, len(self.files)))
        name = self._name(path)
        file = self.files.get(path) or MaskedFile(path, name, self._candidates[path], stand_in, name)
        content = masked.text.encode(errors="surrogateescape") if masked else data
        keys = masked.keys if masked else []
        if content != file.content:
            _write_in_place(file.stand_in, content)
        if (content, keys, masked is not None) != (file.content, file.keys, file.is_needed):
            self.changes += 1
        if file.is_needed != (masked is not None):
            log.debug("%s %r", "Masking" if masked else "No longer masking", path)
        file.content = content
        file.keys = keys
        file.is_needed = masked is not None
        with contextlib.suppress(SandboxError):
            file.pin = PinnedPath(path) if masked else None
        self.files = {**self.files, path: file}

    def _follow_rename(self, path: str) -> None:
        """Keep a file masked under a new name, even in a folder that no search enters, such as node_modules."""
        if (file := self.files.get(path)) and file.pin and (current := file.pin.location()):
            self._renamed.add(current)
            self._add_candidates([(current, file.kind)])

    def _follow_hard_links(self, paths: Iterable[str]) -> None:
        """Add the other names of these files as candidates."""
        kinds = {}
        for path in paths:
            with contextlib.suppress(OSError):
                if (found := os.lstat(path)).st_nlink > 1:
                    kinds[found.st_ino] = self._candidates[path]
        if not kinds:
            return
        for top in self._searches:
            self._add_candidates((path, kinds[inode]) for path, inode in credentials.hard_links(top, kinds))


def _has_gone(path: str) -> bool:
    """Return True if a file does not exist. A file in a folder that cannot be entered still counts as existing."""
    try:
        os.lstat(path)
    except OSError as error:
        return not isinstance(error, PermissionError)
    return False


def _write_in_place(path: str, content: bytes) -> None:
    """Write a stand-in that a guest with any user id can read. Its folder keeps the host's other users out."""
    try:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(content)
            file.truncate()
    except OSError as error:
        message = f"A credential file cannot be hidden, since {path} cannot be written: {error.strerror}."
        raise SandboxError("no_space", message, "Free some space on that disk.") from None
