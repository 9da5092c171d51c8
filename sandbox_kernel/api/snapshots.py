"""The operations on snapshots, checkpoints, clones and volumes."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .lifecycle import DEFAULT_LIFETIME, Status
from .messages import Addressed, Caller, HostPath, Request, Text
from .operation import Operation

DumpId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{12}\Z")]
"""The id of a dump of its namespace that a kernel has already written."""


class Snapshot(Struct, kw_only=True):
    """A saved copy of a sandbox's home folder and packages, and perhaps of its workspace and variables."""

    id: str
    name: str
    folder: str | None
    """The workspace whose sandboxes may restore and delete the snapshot."""
    source: str
    """The name of the sandbox that the snapshot was saved from."""
    created: float
    size: int
    added: int
    """The bytes that the snapshot takes in the store, beyond what older snapshots hold."""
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
    """The snapshot's name, of letters, digits, dots, hyphens and underscores."""
    workspace: bool = False
    """Include the workspace's files."""
    variables: bool = False
    """Include the Python kernel's variables, imports, functions and classes."""
    dump: DumpId | None = None


class RestoreSnapshot(Addressed, kw_only=True):
    name: Text
    """The snapshot's name or id."""
    workspace: bool = False
    """Restore the workspace too. The files that this replaces are saved first."""
    variables: bool = True
    """Load the snapshot's variables, if it has any."""
    dry_run: bool = False
    """Change nothing, and list the files that `workspace` would delete, overwrite and add."""
    as_shown: Text | None = None
    """The `token` of a dry run. Nothing is restored if other files would change."""


class RestorePreview(Struct, kw_only=True):
    """The changes that restoring a workspace would make. Each list has only its first 5,000 paths."""

    folder: str
    """The folder on the host that would change. In `review` and `copy` mode that is the private copy."""
    deleted: list[str]
    overwritten: list[str]
    added: list[str]
    counts: dict[str, int]
    """The full length of each list, by the list's name."""
    token: str
    """A fingerprint of these changes, to pass as `as_shown`."""


class RestoreResult(Struct, kw_only=True):
    snapshot: Snapshot
    pending: bool
    """True if the restore waits for the end of the cell or command that asked for it."""
    saved: str | None = None
    """The folder that keeps the workspace's files that were overwritten or deleted."""
    left: list[str] = []
    """Up to 100 paths in the workspace that were not restored: symlinks, and files that the host runs by itself."""
    preview: RestorePreview | None = None
    """The result of a dry run."""


class ListSnapshots(Request, kw_only=True):
    of: Text | None = None
    """List only the snapshots of this sandbox's workspace."""


class DeleteSnapshot(Request, kw_only=True):
    caller: Caller | None = None
    name: Text
    """The snapshot's name or id."""


class ExportSnapshot(Request, kw_only=True):
    name: Text
    """The snapshot's name or id."""
    path: HostPath
    """The file to write."""
    overwrite: bool = False
    """Replace the file if it exists."""


class ExportResult(Struct):
    path: str
    size: int


class ImportSnapshot(Request, kw_only=True):
    caller: Caller
    path: HostPath
    """A file that `snapshot export` wrote."""
    name: Text | None = None
    """The name for the snapshot. The default is the name that it was exported with."""
    folder: HostPath | None = None
    """The workspace whose notebooks may restore the snapshot."""


class Undo(Addressed, kw_only=True):
    steps: Annotated[int, Meta(ge=1, le=100)] = 1
    """How many cells to go back."""
    cell: Annotated[int, Meta(ge=0, le=1 << 31)] | None = None
    """Go back to before the cell with this number, instead of counting steps."""


class UndoResult(Struct, kw_only=True):
    cell: int | None
    """The number of the first cell that is undone."""
    pending: bool
    """True if the undo waits for the end of the cell that asked for it."""
    unsaved: dict[str, str]
    """The variables that do not come back, each with the cause."""


class Clone(Addressed, kw_only=True):
    name: Text | None = None
    """The new sandbox's name. By default a name is generated."""
    title: Annotated[str, Meta(max_length=200)] = ""
    """A short description of what the new sandbox is for."""
    variables: bool = False
    """Copy the Python kernel's variables, imports, functions and classes."""
    same_folder: bool = False
    """Share the same host folder, instead of working in a copy of the workspace."""
    lifetime: Text = DEFAULT_LIFETIME
    """When the clone ends: `idle` after 10 minutes without use, a time such as 1h, or `connection` when its creator
    disconnects."""


class Volume(Struct, kw_only=True):
    """A lasting folder that any sandbox can be given."""

    name: str
    capacity: int | None
    used: int
    created: float
    kept_for: str | None
    """The folder whose packages the volume holds, if the `keep` setting created it."""
    writers: list[str]
    readers: list[str]


class Volumes(Struct):
    volumes: list[Volume]


class CreateVolume(Request, kw_only=True):
    caller: Caller
    name: Text
    """The volume's name, of letters, digits, dots, hyphens and underscores."""
    capacity: Text = "10GiB"
    """How much the volume may hold."""
    snapshot: Text | None = None
    """The snapshot whose files the volume starts with."""
    part: Literal["layer", "workspace"] = "layer"
    """The part of the snapshot to copy: `layer` for its home folder and packages, or `workspace`."""


class DeleteVolume(Request, kw_only=True):
    name: Text
    """The volume's name."""


class Prune(Request, kw_only=True):
    caller: Caller


class PruneResult(Struct):
    freed: int
    """The bytes that were freed."""
    held: int
    """The bytes that the remaining snapshots and volumes hold."""
    volumes: list[str]
    """The deleted volumes, which kept the packages of folders that no longer exist."""
    images: list[str]
    """The deleted images, which an install had derived or a build had replaced."""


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
    "Go back to a snapshot. This stops everything that runs.",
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
