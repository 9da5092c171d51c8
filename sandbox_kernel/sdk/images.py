"""Building images, and making one of a sandbox."""

from .base import AsyncBase, Base


class AsyncImages(AsyncBase):
    pass


class Images(Base):
    pass
