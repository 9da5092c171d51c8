"""Child sandboxes, and links between sandboxes."""

from .base import AsyncBase, Base


class AsyncFamily(AsyncBase):
    pass


class Family(Base):
    pass
