"""Turning a request, the settings and the state of the host into a plan for a box. All of it may block."""

from .environment import Kernel, python_kernel
from .limits import box_limits
from .making import Past, make_plan
from .network import NetworkPlan, Stamps, stamps, warnings
from .pins import Pin, moved
from .plan import Attached, Claimed, Folders, Plan, start_timeout
from .shares import check_remembered
from .volumes import Synced, layer_volume
from .wanted import wanted_variables
from .workspace import Workspace

__all__ = [
    "Attached",
    "Claimed",
    "Folders",
    "Kernel",
    "NetworkPlan",
    "Past",
    "Pin",
    "Plan",
    "Stamps",
    "Synced",
    "Workspace",
    "box_limits",
    "check_remembered",
    "layer_volume",
    "make_plan",
    "moved",
    "python_kernel",
    "stamps",
    "start_timeout",
    "wanted_variables",
    "warnings",
]
