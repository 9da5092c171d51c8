"""Snapshots, checkpoints, clones and volumes."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .lifecycle import DEFAULT_LIFETIME, Status
from .messages import Addressed, Caller, HostPath, Request, Text
from .operation import Operation

DumpId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{12}\Z")]


class Snapshot(Struct, kw_only=True):
    id: str
    name: str
    folder: str | None
    """The workspace whose sandboxes may restore and delete it."""
    source: str
    """The name of the sandbox that it was saved from."""
    created: float
    size: int
    added: int
    """The bytes that it takes in the store, beyond what older snapshots hold."""
    files: int
    image: str
    python: str
    workspace: bool
    variables: list[str] | None
    unsaved: dict[str, str]
    """The variables that could not be saved, each with the cause."""
    used_by: list[str]


class Snapshots(Struct):
    snapshots: list[Snapshot]


class SaveSnapshot(Addressed, kw_only=True):
    name: Text
    """Letters, digits, dots, hyphens and underscores."""
    workspace: bool = False
    """Include the workspace's files."""
    variables: bool = False
    """Include the Python kernel's variables, imports, functions and classes."""
    dump: DumpId | None = None


class RestoreSnapshot(Addressed, kw_only=True):
    name: Text
    """A snapshot's name or id."""
    workspace: bool = False
    """Put its workspace back too. What that replaces is saved first."""
    variables: bool = True
    """Load its variables, if it has any."""
    dry_run: bool = False
    """Change nothing, and list the files that `workspace` would delete, overwrite and add."""
    as_shown: Text | None = None
    """The `token` of a dry run. Nothing is restored if other files would change."""


class RestorePreview(Struct, kw_only=True):
    """What restoring a workspace would do. Each list has its first 5,000 paths."""

    folder: str
    """The folder on the host that would change. In `review` and `copy` mode that is the private copy."""
    deleted: list[str]
    overwritten: list[str]
    added: list[str]
    counts: dict[str, int]
    """The full length of each of those lists, by its name."""
    token: str


class RestoreResult(Struct, kw_only=True):
    snapshot: Snapshot
    pending: bool
    """It happens once the cell or the command that asked for it has ended."""
    saved: str | None = None
    """Where the workspace's files that were overwritten or deleted are kept."""
    left: list[str] = []
    """Paths in the workspace that were left as they are: links, and what the host runs. 100 at most."""
    preview: RestorePreview | None = None
    """The result of a dry run."""


class ListSnapshots(Request, kw_only=True):
    of: Text | None = None
    """Only those of this sandbox's workspace."""


class DeleteSnapshot(Request, kw_only=True):
    caller: Caller | None = None
    name: Text
    """A snapshot's name or id."""


class ExportSnapshot(Request, kw_only=True):
    name: Text
    """A snapshot's name or id."""
    path: HostPath
    """The file to write."""
    overwrite: bool = False
    """Replace that file if it is there."""


class ExportResult(Struct):
    path: str
    size: int


class ImportSnapshot(Request, kw_only=True):
    caller: Caller
    path: HostPath
    """A file that `snapshot export` wrote."""
    name: Text | None = None
    """By default, the one that it had."""
    folder: HostPath | None = None
    """The workspace whose notebooks may restore it."""


class Undo(Addressed, kw_only=True):
    steps: Annotated[int, Meta(ge=1, le=100)] = 1
    """How many cells to go back."""
    cell: Annotated[int, Meta(ge=0, le=1 << 31)] | None = None
    """Instead, go back to before the cell with this number."""


class UndoResult(Struct, kw_only=True):
    cell: int | None
    """The number of the first cell that is undone."""
    pending: bool
    """It happens once the cell that asked for it has ended."""
    unsaved: dict[str, str]
    """The variables that do not come back, each with the cause."""


class Clone(Addressed, kw_only=True):
    name: Text | None = None
    """The new sandbox's. It gets one by default."""
    title: Annotated[str, Meta(max_length=200)] = ""
    """What it is for."""
    variables: bool = False
    """Copy the Python kernel's variables, imports, functions and classes."""
    same_folder: bool = False
    """Work in the same folder of yours, and not in a copy of the workspace."""
    lifetime: Text = DEFAULT_LIFETIME
    """When it ends by itself: a time such as 1h, or `connection` for when its creator goes."""


class Volume(Struct, kw_only=True):
    name: str
    capacity: int | None
    used: int
    created: float
    kept_for: str | None
    """The folder whose packages it holds, if `keep` made it."""
    writers: list[str]
    readers: list[str]


class Volumes(Struct):
    volumes: list[Volume]


class CreateVolume(Request, kw_only=True):
    caller: Caller
    name: Text
    """Letters, digits, dots, hyphens and underscores."""
    capacity: Text = "10GiB"
    """How much it may hold."""
    snapshot: Text | None = None
    """Begin with the files of this one."""
    part: Literal["layer", "workspace"] = "layer"
    """Which of the snapshot's files: its home and packages, or its workspace."""


class DeleteVolume(Request, kw_only=True):
    name: Text


class Prune(Request, kw_only=True):
    caller: Caller


class PruneResult(Struct):
    freed: int
    held: int
    """By the snapshots and volumes that are left."""
    volumes: list[str]
    """Those that kept the packages of folders that have gone."""
    images: list[str]
    """Those that an install derived, or a build replaced."""


SNAPSHOT_SAVE = Operation(
    "snapshot-save",
    SaveSnapshot,
    Snapshot,
    "Save the home folder and installed packages.",
    guest=True,
    positional=("name",),
)
SNAPSHOT_RESTORE = Operation(
    "snapshot-restore",
    RestoreSnapshot,
    RestoreResult,
    "Go back to a snapshot. All that runs ends.",
    guest=True,
    positional=("name",),
)
SNAPSHOT_LIST = Operation(
    "snapshot-list", ListSnapshots, Snapshots, "List snapshots.", guest=True, reads=True, positional=("of",)
)
SNAPSHOT_DELETE = Operation(
    "snapshot-delete", DeleteSnapshot, Snapshot, "Delete a snapshot.", guest=True, positional=("name",)
)
SNAPSHOT_EXPORT = Operation(
    "snapshot-export", ExportSnapshot, ExportResult, "Write a snapshot to a file.", positional=("name", "path")
)
SNAPSHOT_IMPORT = Operation(
    "snapshot-import", ImportSnapshot, Snapshot, "Read a snapshot from a file.", positional=("path", "name")
)
UNDO = Operation("undo", Undo, UndoResult, "Go back to before an earlier cell.", guest=True, positional=("steps",))
CLONE = Operation(
    "clone", Clone, Status, "Create a sandbox that begins as a copy of another.", agent=True, positional=("name",)
)
VOLUME_CREATE = Operation("volume-create", CreateVolume, Volume, "Create a volume.", positional=("name",))
VOLUME_LIST = Operation("volume-list", Request, Volumes, "List volumes.", reads=True)
VOLUME_DELETE = Operation("volume-delete", DeleteVolume, Volume, "Delete a volume and its files.", positional=("name",))
PRUNE = Operation("prune", Prune, PruneResult, "Free the space that no sandbox, snapshot or volume needs.")
