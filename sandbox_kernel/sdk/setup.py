"""Methods for setting a sandbox up: packages and Git."""

from .base import AsyncBase, Base


class AsyncSetUp(AsyncBase):
    pass


class SetUp(Base):
    pass
