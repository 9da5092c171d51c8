"""Events, and what each sandbox has used."""

from .insight import Insight

__all__ = ["Insight"]
