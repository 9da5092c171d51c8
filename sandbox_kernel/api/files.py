"""The operations on files: reading and writing, transfers, mirrored folders, review and mounts.

In a path, a byte that is not UTF-8 is written as \\xNN. See `wire.filenames`.
"""

import posixpath
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

from .messages import Addressed, Caller, HistoricalRequest, HostPath, MountInfo, Request, Text
from .operation import Operation

_ESCAPED = Meta(min_length=1, extra={"spelled": True})
GuestPath = Annotated[Text, _ESCAPED]
"""A path in the sandbox. It is relative to the workspace, unless it begins with / or with ~/ for the home folder."""
AnyHostPath = Annotated[HostPath, _ESCAPED]
Encoding = Literal["text", "base64"]
Kind = Literal["file", "folder", "link", "other"]

MAX_READ_BYTES = 8 << 20
_BINARY_FACES = frozenset({"rest", "sdk"})


class PathRequest(Addressed, kw_only=True):
    path: GuestPath
    """The path in the sandbox, relative to its workspace."""


class Ls(Addressed, kw_only=True):
    path: GuestPath = "."
    """The folder or file in the sandbox to list. The default is the workspace."""
    depth: Annotated[int, Meta(ge=1, le=100)] = 1
    """How many levels of folders to list. Symlinks to folders are not followed."""
    limit: Annotated[int, Meta(ge=1, le=20_000)] = 1000
    """List at most this many entries, starting with those nearest the top."""
    passive: bool = False
    """Do not reset the sandbox's idle time, and do not start the sandbox if it has stopped."""


class DirEntry(Struct, kw_only=True):
    """One file, folder or symlink in a listing."""

    path: str
    """The path, in the form that other operations take."""
    kind: Kind
    """The kind of entry. `link` is a symlink, and `other` is a pipe, a socket or a device."""
    size: int
    mode: int
    modified: float
    target: str | None = None
    """Where a symlink points."""
    unreadable: bool = False
    """True for a folder that could not be listed."""


class Listing(Struct):
    """The entries of a folder. Iterating over it gives each entry."""

    entries: list[DirEntry]
    truncated: bool
    """True if there are more entries than the limit."""

    def __iter__(self) -> Iterator[DirEntry]:
        return iter(self.entries)


class Read(PathRequest, kw_only=True):
    offset: Annotated[int, Meta(ge=0, le=1 << 53)] = 0
    """How many lines to skip."""
    limit: Annotated[int, Meta(ge=1, le=1 << 53)] | None = None
    """Read at most this many lines. They may have up to 8 MiB together."""
    encoding: Encoding = "text"
    """How to encode the content in the reply. With `text`, the file must be UTF-8."""


class Content(Struct, kw_only=True):
    """A file's content, or some of its lines."""

    path: str
    content: str
    encoding: Encoding
    size: int
    """The size of the whole file, in bytes."""
    next_offset: int | None
    """The `offset` for the next read, or None if no more lines follow."""


class Write(Addressed, kw_only=True):
    path: GuestPath | None = None
    """The path in the sandbox, relative to its workspace. Missing folders are created, and an existing file is
    replaced."""
    content: str | None = None
    """The file's whole content."""
    files: Annotated[dict[GuestPath, str], Meta(max_length=1000)] = {}
    """The contents of several files by path, instead of `path` and `content`. Either all are written or none."""
    encoding: Encoding = "text"
    """How the contents are encoded in the request. Text is written as UTF-8."""


class FileInfo(Struct):
    path: str
    size: int


class WriteResult(Struct):
    files: list[FileInfo]


class MovePath(Addressed, kw_only=True):
    source: GuestPath
    """The file or folder in the sandbox to move."""
    target: GuestPath
    """The new path, or a folder to move into."""
    overwrite: bool = False
    """Replace an existing file."""


class Rm(PathRequest, kw_only=True):
    recursive: bool = False
    """Remove a folder with everything in it."""
    missing_ok: bool = False
    """Do nothing if the path does not exist."""


class PathResult(Struct):
    path: str


class Upload(Addressed, kw_only=True):
    source: AnyHostPath
    """The file or folder on the host to copy."""
    target: GuestPath | None = None
    """The path of the copy in the sandbox, or a folder to put a file in. The default is the same name in the
    workspace."""


class Download(Addressed, kw_only=True):
    source: GuestPath
    """The file or folder in the sandbox to copy."""
    target: AnyHostPath
    """The path of the copy on the host, or a folder to put a file in."""
    overwrite: bool = False
    """Replace existing files. The old ones are kept for 30 days."""


class SkippedFile(Struct):
    """A file that a transfer left out, with the reason."""

    path: str
    why: str


class Transfer(Struct, kw_only=True):
    """The result of an upload or a download."""

    source: str
    target: str
    files: int
    size: int
    """The number of bytes copied."""
    skipped: list[SkippedFile]
    """The first 100 files that were left out."""
    skipped_count: int
    saved: str | None = None
    """The folder that keeps the host's files that were replaced."""


class StartSync(Addressed, kw_only=True):
    source: AnyHostPath
    """The folder on the host to mirror."""
    target: GuestPath | None = None
    """The folder in the sandbox to keep up to date. The default is the same name in the workspace."""


class StopSync(Addressed, kw_only=True):
    target: GuestPath | None = None
    """The mirrored folder in the sandbox. The default is all of them."""


class SyncStatus(Struct, kw_only=True):
    """The state of one host folder that is mirrored into a sandbox."""

    source: str
    target: str
    by: str
    """Who started the mirror: `user` or an AI agent's name."""
    files: int
    """How many files are kept up to date."""
    updated: float
    """When the mirror last changed a file."""
    problems: list[str]
    """The first 10 changes that could not be copied. The mirror keeps trying them."""


class Syncs(Struct):
    syncs: list[SyncStatus]


_PATH = ("path",)
_SOURCE_AND_TARGET = ("source", "target")

LS = Operation("ls", Ls, Listing, "List a folder.", guest=True, reads=True, positional=_PATH)
READ = Operation("read", Read, Content, "Read a file, or some of its lines.", guest=True, reads=True, positional=_PATH)
WRITE = Operation(
    "write", Write, WriteResult, "Create or replace one file or several.", guest=True, positional=_PATH, text="content"
)
MKDIR = Operation(
    "mkdir", PathRequest, PathResult, "Create a folder, with any missing parents.", guest=True, positional=_PATH
)
MV = Operation(
    "mv", MovePath, PathResult, "Move or rename a file or a folder.", guest=True, positional=_SOURCE_AND_TARGET
)
RM = Operation("rm", Rm, PathResult, "Remove a file, a symlink or a folder.", guest=True, positional=_PATH)
# The first event has `total`. Exactly that many bytes follow as `stdout`, or else an error.
READ_BYTES = Operation(
    "read-bytes", PathRequest, FileInfo, "Stream a file of any size.", guest=True, reads=True, faces=_BINARY_FACES
)
WRITE_BYTES = Operation(
    "write-bytes", PathRequest, FileInfo, "Write a file of any size from a stream.", guest=True, faces=_BINARY_FACES
)
UPLOAD = Operation(
    "upload", Upload, Transfer, "Copy a file or a folder into a sandbox.", agent=True, positional=_SOURCE_AND_TARGET
)
DOWNLOAD = Operation(
    "download",
    Download,
    Transfer,
    "Copy a file or a folder out of a sandbox.",
    agent=True,
    positional=_SOURCE_AND_TARGET,
)
SYNC_START = Operation(
    "sync-start",
    StartSync,
    SyncStatus,
    "Copy a folder into a sandbox, and keep the copy up to date.",
    agent=True,
    positional=_SOURCE_AND_TARGET,
)
SYNC_STOP = Operation(
    "sync-stop", StopSync, Syncs, "Stop updating a folder's copy. The copy stays.", agent=True, positional=("target",)
)
SYNC_LIST = Operation(
    "sync-list", Addressed, Syncs, "List the folders that are kept up to date.", agent=True, reads=True
)


def default_download_target(source: str) -> str:
    """Return where a download goes by default: the source's own name, in the current folder."""
    name = posixpath.basename(posixpath.normpath(source))
    return f"./{'' if name == '..' else name}"


class SelectChanges(HistoricalRequest, kw_only=True):
    """A selection of the changes that wait for review.

    If `paths` is empty, a `folder` below the top of the workspace selects the changes in that folder.
    """

    paths: Annotated[list[Text], Meta(max_length=5000)] = []
    """The files or folders to include, relative to the top of the workspace. The default is all changes."""


class ApplyChanges(SelectChanges, kw_only=True):
    force: bool = False
    """Overwrite files that have changed in the real folder too."""
    as_shown: Text | None = None
    """The `token` of a diff of the same paths. Nothing is applied if they have changed since that diff."""


class DiscardChanges(SelectChanges, kw_only=True):
    as_shown: Text | None = None
    """The `token` of a diff of the same paths. Nothing is discarded if they have changed since that diff."""


class ChangeMounts(Request, kw_only=True):
    caller: Caller
    folder: HostPath = "."
    """The folder whose sandboxes get the mount."""
    source: HostPath | None = None
    """The file or folder on the host to share. Without this, the folder's mounts are only listed."""
    target: Text | None = None
    """The path in the sandbox. The default is the same path as on the host."""
    mode: Literal["ro", "rw"] = "ro"
    """Whether the code may only read the mount (ro), or write it too (rw)."""
    remove: bool = False
    """Forget the mount instead of adding it."""


class Mounts(Struct):
    folder: str
    mounts: list[MountInfo]


class FileChange(Struct):
    """One change that waits for review."""

    path: str
    kind: Literal["added", "modified", "deleted"]
    conflict: bool
    """True if the real file has changed too."""
    held: str | None
    """Why the change cannot be applied, or was not applied."""


class Diff(Struct):
    """The changes that wait for review."""

    folder: str
    changes: list[FileChange]
    patch: str
    token: str
    """A fingerprint of these changes, to pass as `as_shown`."""
    paths: list[str]
    """The paths that the diff was limited to."""


class ReviewResult(Struct):
    """The result of applying or discarding changes."""

    folder: str
    done: list[FileChange]
    left: list[FileChange]
    saved: str | None
    """The folder that keeps the files that were overwritten or deleted."""


DIFF = Operation(
    "diff", SelectChanges, Diff, "Show the changes that wait for review.", guest=True, reads=True, positional=("paths",)
)

APPLY = Operation(
    "apply", ApplyChanges, ReviewResult, "Write reviewed changes to the real folder.", positional=("paths",)
)

DISCARD = Operation(
    "discard", DiscardChanges, ReviewResult, "Drop changes that wait for review.", positional=("paths",)
)

MOUNT = Operation(
    "mount", ChangeMounts, Mounts, "Share a path with a folder's sandboxes from now on.", positional=("source",)
)
