"""Turning a request, the settings and the state of the host into a plan for a box. All of it may block."""

from .network import NetworkPlan, Stamps, stamps, warnings
from .pins import Pin
from .plan import Folders, Plan, make_plan, wanted_variables
from .shares import check_remembered

__all__ = [
    "Folders",
    "NetworkPlan",
    "Pin",
    "Plan",
    "Stamps",
    "check_remembered",
    "make_plan",
    "stamps",
    "wanted_variables",
    "warnings",
]
