"""Making a guest's messages safe for a browser that holds Jupyter's token.

Everything here works by allowlist: what is not understood is held back, with a notice.
"""

from .budget import Budget
from .context import Context, TooMuch
from .messages import OutputFilter
from .outbox import Outbox
from .redraws import Redraws
from .renderer import Renderer

__all__ = ["Budget", "Context", "Outbox", "OutputFilter", "Redraws", "Renderer", "TooMuch"]
