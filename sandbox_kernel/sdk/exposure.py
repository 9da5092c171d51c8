"""Raw connections to a sandbox's ports."""

from ..api import ports as e
from ..api.ports import ClosedPort, ExposedPort
from .base import AsyncBase, Base, blocking


class AsyncExposure(AsyncBase):
    async def expose(self, port: int, *, host_port: int | None = None) -> ExposedPort:
        """Listen on this machine's 127.0.0.1, and carry each connection to that port. Ask again for the counts."""
        return await self._call(e.EXPOSE, port=port, host_port=host_port)

    async def unexpose(self, port: int) -> ClosedPort:
        """Stop listening, and cut the connections."""
        return await self._call(e.UNEXPOSE, port=port)


class Exposure(Base):
    expose = blocking(AsyncExposure.expose)
    unexpose = blocking(AsyncExposure.unexpose)
