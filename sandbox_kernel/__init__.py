"""Run untrusted code in Jupyter.

The Python API is what `__all__` lists: `Sandbox`, `AsyncSandbox`, `SandboxError`, and the types of their replies.
Every submodule is private. docs/reference/compatibility.md names the rest of the public surface.
"""

import importlib
from typing import TYPE_CHECKING

from .errors import SandboxError
from .version import __version__

if TYPE_CHECKING:
    from .api.children import Children, RemainingBudget
    from .api.commands import ExecResult, JobLog, Repository, Run
    from .api.files import (
        Diff,
        DirEntry,
        FileChange,
        FileInfo,
        Listing,
        ReviewResult,
        SkippedFile,
        SyncStatus,
        Transfer,
    )
    from .api.images import BuildResult, Image
    from .api.kernels import CodeError, CodeResult
    from .api.lifecycle import Bypass, Diagnosis, DoctorCheck, LimitStatus, Status
    from .api.messages import MountInfo
    from .api.network import (
        FolderGrant,
        KeyStatus,
        LogEntry,
        NetChange,
        NetStatus,
        OpenConnections,
        PeerLinkInfo,
        PendingRequest,
        SecretStatus,
        Suggestion,
    )
    from .api.ports import ClosedPort, ExposedPort, ListeningPort, Ports, Preview
    from .api.snapshots import ExportResult, PruneResult, RestorePreview, RestoreResult, Snapshot, UndoResult, Volume
    from .api.telemetry import (
        EngineInfo,
        Health,
        HealthWarning,
        Info,
        PoolInfo,
        QuotaUsage,
        SandboxEvent,
        SandboxUsage,
        Stats,
        Usage,
        UsageAmounts,
    )
    from .sdk import AsyncSandbox, Sandbox

__all__ = [
    "AsyncSandbox",
    "BuildResult",
    "Bypass",
    "Children",
    "ClosedPort",
    "CodeError",
    "CodeResult",
    "Diagnosis",
    "Diff",
    "DirEntry",
    "DoctorCheck",
    "EngineInfo",
    "ExecResult",
    "ExportResult",
    "ExposedPort",
    "FileChange",
    "FileInfo",
    "FolderGrant",
    "Health",
    "HealthWarning",
    "Image",
    "Info",
    "JobLog",
    "KeyStatus",
    "LimitStatus",
    "ListeningPort",
    "Listing",
    "LogEntry",
    "MountInfo",
    "NetChange",
    "NetStatus",
    "OpenConnections",
    "PeerLinkInfo",
    "PendingRequest",
    "PoolInfo",
    "Ports",
    "Preview",
    "PruneResult",
    "QuotaUsage",
    "RemainingBudget",
    "Repository",
    "RestorePreview",
    "RestoreResult",
    "ReviewResult",
    "Run",
    "Sandbox",
    "SandboxError",
    "SandboxEvent",
    "SandboxUsage",
    "SecretStatus",
    "SkippedFile",
    "Snapshot",
    "Stats",
    "Status",
    "Suggestion",
    "SyncStatus",
    "Transfer",
    "UndoResult",
    "Usage",
    "UsageAmounts",
    "Volume",
    "__version__",
]

_LAZY_MODULES = (
    ".sdk",
    ".api.children",
    ".api.commands",
    ".api.files",
    ".api.images",
    ".api.kernels",
    ".api.lifecycle",
    ".api.messages",
    ".api.network",
    ".api.ports",
    ".api.snapshots",
    ".api.telemetry",
)


def __getattr__(name: str) -> object:
    """Import a public name on first use. Every kernel start imports this package, so importing it must be quick."""
    if name in __all__:
        for module_name in _LAZY_MODULES:
            module = importlib.import_module(module_name, __name__)
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
