"""Turning a request, the settings and the state of the host into a plan for a box. All of it may block."""

from .plan import Folders, Plan, make_plan, wanted_variables
from .settings_files import load_settings

__all__ = ["Folders", "Plan", "load_settings", "make_plan", "wanted_variables"]
