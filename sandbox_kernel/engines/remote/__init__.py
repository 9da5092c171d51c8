"""The engine `remote`: boxes that a Hub's shared gateway runs."""

from .box import RemoteBox
from .engine import VARIABLES, Remote, appeal, under_terms

__all__ = ["VARIABLES", "Remote", "RemoteBox", "appeal", "under_terms"]
