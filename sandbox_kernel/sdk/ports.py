"""Methods for ports and previews."""

from ..api import ports as p
from .base import AsyncBase, Base, blocking


class AsyncPreviews(AsyncBase):
    async def ports(self) -> p.Ports:
        """What listens in it, its previews, and its exposed ports."""
        return await self._call(p.PORTS)

    async def preview(self, port: int, *, public: bool = False, lifetime: str | None = None) -> p.Preview:
        """An address for the web server on that port: `url` for a browser, and `path_url` for a program."""
        return await self._call(p.PREVIEW, port=port, public=public, lifetime=lifetime)

    async def unpreview(self, port: int) -> p.ClosedPort:
        """End that port's previews, and cut their connections."""
        return await self._call(p.UNPREVIEW, port=port)


class Previews(Base):
    ports = blocking(AsyncPreviews.ports)
    preview = blocking(AsyncPreviews.preview)
    unpreview = blocking(AsyncPreviews.unpreview)
