"""Events, and what each sandbox has used."""

from . import health
from .insight import Insight

__all__ = ["Insight", "health"]
