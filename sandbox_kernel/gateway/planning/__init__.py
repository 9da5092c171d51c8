"""Turning a request, the settings and the state of the host into a plan for a box. All of it may block."""

from .environment import Kernel, python_kernel
from .limits import box_limits
from .network import NetworkPlan, Stamps, stamps, warnings
from .pins import Pin
from .plan import Folders, Plan, make_plan, wanted_variables
from .shares import check_remembered

__all__ = [
    "Folders",
    "Kernel",
    "NetworkPlan",
    "Pin",
    "Plan",
    "Stamps",
    "box_limits",
    "check_remembered",
    "make_plan",
    "python_kernel",
    "stamps",
    "wanted_variables",
    "warnings",
]
