"""Methods for files."""

from .base import AsyncBase, Base


class AsyncFiles(AsyncBase):
    pass


class Files(Base):
    pass
