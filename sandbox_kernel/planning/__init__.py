"""Turning a request, the settings and the state of the host into a `Plan` for one box.

`make_plan` is the entry point; start reading at `builder.py`. Planning starts no box and runs none of a guest's code.
Almost every function here reads the disk and blocks, so the gateway calls them in a thread.
"""

from .builder import PreviousPlan, make_plan
from .environment import KernelCommand, python_kernel, required_env
from .mounts import check_saved_mount
from .network import NetworkPlan, SettingsStamps, plan_secrets, rule_warnings, settings_stamps
from .pins import PinnedPath, moved_error
from .plan import AttachedVolume, Plan, SandboxFolders, StorageClaim, box_limits, start_timeout
from .volumes import SyncedVolume, layer_volume
from .workspace import Workspace

__all__ = [
    "AttachedVolume",
    "KernelCommand",
    "NetworkPlan",
    "PinnedPath",
    "Plan",
    "PreviousPlan",
    "SandboxFolders",
    "SettingsStamps",
    "StorageClaim",
    "SyncedVolume",
    "Workspace",
    "box_limits",
    "check_saved_mount",
    "layer_volume",
    "make_plan",
    "moved_error",
    "plan_secrets",
    "python_kernel",
    "required_env",
    "rule_warnings",
    "settings_stamps",
    "start_timeout",
]
