"""Turning a request, the settings and the state of the host into a plan for a box. All of it may block."""

from .environment import Kernel, python_kernel
from .limits import box_limits
from .network import NetworkPlan, Stamps, stamps, warnings
from .pins import Pin, moved
from .plan import Folders, Plan, make_plan, wanted_variables
from .shares import check_remembered
from .volumes import LAYER_VOLUME, Synced

__all__ = [
    "LAYER_VOLUME",
    "Folders",
    "Kernel",
    "NetworkPlan",
    "Pin",
    "Plan",
    "Stamps",
    "Synced",
    "box_limits",
    "check_remembered",
    "make_plan",
    "moved",
    "python_kernel",
    "stamps",
    "wanted_variables",
    "warnings",
]
