"""Methods for seeing into sandboxes."""

from .base import AsyncBase, Base


class AsyncInsight(AsyncBase):
    pass


class Insight(Base):
    pass
