"""The operations for files. A byte of a name that is not UTF-8 is spelled \\xNN, as `wire.filenames` says."""

import posixpath
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

from .messages import Addressed, Caller, HistoricalRequest, HostPath, MountInfo, Request, Text
from .operation import Operation

_SPELLED = Meta(min_length=1, extra={"spelled": True})
GuestPath = Annotated[Text, _SPELLED]
"""As the sandbox sees it: from the workspace, from its home folder after ~/, or from the top after /."""
AnyHostPath = Annotated[HostPath, _SPELLED]
Encoding = Literal["text", "base64"]
Kind = Literal["file", "folder", "link", "other"]

MAX_READ_BYTES = 8 << 20
_RAW = frozenset({"rest", "sdk"})


class PathRequest(Addressed, kw_only=True):
    path: GuestPath
    """In the sandbox, from its workspace."""


class Ls(Addressed, kw_only=True):
    path: GuestPath = "."
    """A folder or a file in the sandbox. The workspace by default."""
    depth: Annotated[int, Meta(ge=1, le=100)] = 1
    """How many levels of folders to list. Links to folders are not entered."""
    limit: Annotated[int, Meta(ge=1, le=20_000)] = 1000
    """At most this many entries, those nearest the top first."""
    passive: bool = False
    """Neither reset the sandbox's idle time, nor start it if it has stopped."""


class DirEntry(Struct, kw_only=True):
    path: str
    """As other operations take it."""
    kind: Kind
    """`other` is a pipe, a socket or a device."""
    size: int
    mode: int
    modified: float
    target: str | None = None
    """A link's text."""
    unreadable: bool = False
    """A folder that could not be listed."""


class Listing(Struct):
    entries: list[DirEntry]
    truncated: bool
    """There are more than the limit."""

    def __iter__(self) -> Iterator[DirEntry]:
        return iter(self.entries)


class Read(PathRequest, kw_only=True):
    offset: Annotated[int, Meta(ge=0, le=1 << 53)] = 0
    """How many lines to skip."""
    limit: Annotated[int, Meta(ge=1, le=1 << 53)] | None = None
    """At most this many lines. They may come to 8 MiB."""
    encoding: Encoding = "text"
    """Text must be UTF-8."""


class Content(Struct, kw_only=True):
    path: str
    content: str
    encoding: Encoding
    size: int
    """Of the whole file, in bytes."""
    next_offset: int | None
    """Where to go on, if more lines follow."""


class Write(Addressed, kw_only=True):
    path: GuestPath | None = None
    """In the sandbox, from its workspace. Missing folders are made, and a file that is there is replaced."""
    content: str | None = None
    """All that the file is to hold."""
    files: Annotated[dict[GuestPath, str], Meta(max_length=1000)] = {}
    """Instead, the contents of several files by their paths. Either all are written, or none."""
    encoding: Encoding = "text"
    """Of the contents. Text is written as UTF-8."""


class FileInfo(Struct):
    path: str
    size: int


class WriteResult(Struct):
    files: list[FileInfo]


class MovePath(Addressed, kw_only=True):
    source: GuestPath
    target: GuestPath
    """Its new path, or a folder to put it in."""
    overwrite: bool = False
    """Replace a file that is there."""


class Rm(PathRequest, kw_only=True):
    recursive: bool = False
    """Remove a folder with all that it holds."""
    missing_ok: bool = False
    """Do nothing if it is not there."""


class PathResult(Struct):
    path: str


class Upload(Addressed, kw_only=True):
    source: AnyHostPath
    """A file or a folder on the host."""
    target: GuestPath | None = None
    """What it becomes in the sandbox: by default, its own name in the workspace. A file may be put in a folder."""


class Download(Addressed, kw_only=True):
    source: GuestPath
    """A file or a folder in the sandbox."""
    target: AnyHostPath
    """What it becomes on the host. A file may be put in a folder."""
    overwrite: bool = False
    """Replace files that are there. They are kept for 30 days."""


class SkippedFile(Struct):
    path: str
    why: str


class Transfer(Struct, kw_only=True):
    source: str
    target: str
    files: int
    size: int
    """In bytes."""
    skipped: list[SkippedFile]
    """The first 100 of what was left out."""
    skipped_count: int
    saved: str | None = None
    """Where the host's files that were replaced are kept."""


class StartSync(Addressed, kw_only=True):
    source: AnyHostPath
    """A folder on the host."""
    target: GuestPath | None = None
    """The folder in the sandbox that follows it: by default, its own name in the workspace."""


class StopSync(Addressed, kw_only=True):
    target: GuestPath | None = None
    """The folder in the sandbox. All of them by default."""


class SyncStatus(Struct, kw_only=True):
    source: str
    target: str
    by: str
    """user, or an agent's name."""
    files: int
    """How many it keeps up to date."""
    updated: float
    """When it last changed anything."""
    problems: list[str]
    """The first 10 things that it could not do. It keeps trying."""


class Syncs(Struct):
    syncs: list[SyncStatus]


_PATH, _BOTH = ("path",), ("source", "target")

LS = Operation("ls", Ls, Listing, "List a folder.", guest=True, reads=True, positional=_PATH)
READ = Operation("read", Read, Content, "Read a file, or some of its lines.", guest=True, reads=True, positional=_PATH)
WRITE = Operation(
    "write", Write, WriteResult, "Write one file or several, whole.", guest=True, positional=_PATH, text="content"
)
MKDIR = Operation(
    "mkdir", PathRequest, PathResult, "Make a folder, and those that lead to it.", guest=True, positional=_PATH
)
MV = Operation("mv", MovePath, PathResult, "Move or rename a file or a folder.", guest=True, positional=_BOTH)
RM = Operation("rm", Rm, PathResult, "Remove a file, a link or a folder.", guest=True, positional=_PATH)
# The first event has `total`. Exactly that many bytes follow as `stdout`, or else an error.
READ_BYTES = Operation(
    "read-bytes", PathRequest, FileInfo, "Stream a file of any size.", guest=True, reads=True, faces=_RAW
)
WRITE_BYTES = Operation(
    "write-bytes", PathRequest, FileInfo, "Write a file of any size from a stream.", guest=True, faces=_RAW
)
UPLOAD = Operation("upload", Upload, Transfer, "Copy a file or a folder into a sandbox.", agent=True, positional=_BOTH)
DOWNLOAD = Operation(
    "download", Download, Transfer, "Copy a file or a folder out of a sandbox.", agent=True, positional=_BOTH
)
SYNC_START = Operation(
    "sync-start", StartSync, SyncStatus, "Copy a folder in, and then each change to it.", agent=True, positional=_BOTH
)
SYNC_STOP = Operation(
    "sync-stop", StopSync, Syncs, "Stop following a folder. Its copy stays.", agent=True, positional=("target",)
)
SYNC_LIST = Operation("sync-list", Addressed, Syncs, "List the folders that are followed.", agent=True, reads=True)


def default_download_target(source: str) -> str:
    """Where a download goes by default."""
    name = posixpath.basename(posixpath.normpath(source))
    return f"./{'' if name == '..' else name}"


class SelectChanges(HistoricalRequest, kw_only=True):
    """Changes in review. A `folder` below the top of the workspace stands for `paths`, if there are none."""

    paths: Annotated[list[Text], Meta(max_length=5000)] = []
    """Files or folders, from the top of the workspace. None means all."""


class ApplyChanges(SelectChanges, kw_only=True):
    force: bool = False
    """Overwrite files that have changed in the real folder too."""
    as_shown: Text | None = None
    """The `token` of a diff of the same paths. Nothing is applied if they have changed since."""


class DiscardChanges(SelectChanges, kw_only=True):
    as_shown: Text | None = None
    """The `token` of a diff of the same paths. Nothing is discarded if they have changed since."""


class ChangeMounts(Request, kw_only=True):
    caller: Caller
    folder: HostPath = "."
    source: HostPath | None = None
    """With none, the folder's mounts are only listed."""
    target: Text | None = None
    mode: Literal["ro", "rw"] = "ro"
    remove: bool = False


class Mounts(Struct):
    folder: str
    mounts: list[MountInfo]


class FileChange(Struct):
    path: str
    kind: Literal["added", "modified", "deleted"]
    conflict: bool
    """The real file has changed too."""
    held: str | None
    """Why it cannot be applied, or was not."""


class Diff(Struct):
    folder: str
    changes: list[FileChange]
    patch: str
    token: str
    paths: list[str]
    """What it was narrowed to."""


class ReviewResult(Struct):
    folder: str
    done: list[FileChange]
    left: list[FileChange]
    saved: str | None
    """Where the files that were overwritten or deleted are kept."""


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
