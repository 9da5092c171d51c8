"""The gateway's end of `inside/errands.py`."""

import asyncio
import itertools
import json

from ...errors import SandboxError
from ...text import printable
from .api import PATIENCE, Json
from .session import Session


class Lost(SandboxError):
    def __init__(self, what: str) -> None:
        hint = "Try again. `kubectl get events` in that namespace may say why."
        super().__init__("start_failed", f"{what} stopped answering while the sandbox was being started.", hint)


class Failed(Exception):
    """With the pod's own words."""


class Errands:
    """Any number may be under way at once."""

    def __init__(self, session: Session, what: str) -> None:
        self._session, self._what = session, what
        self._numbers = itertools.count()
        self._waiting: dict[object, asyncio.Future[Json]] = {}
        self._hearing = asyncio.create_task(self._hear())

    @property
    def is_alive(self) -> bool:
        return not self._hearing.done()

    async def ask(self, name: str, *arguments: object, patience: float | None = PATIENCE) -> object:
        number = next(self._numbers)
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            await self._send(number, name, arguments)
            either: list[asyncio.Future[Json] | asyncio.Task[None]] = [answer, self._hearing]
            await asyncio.wait(either, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._waiting[number]
        if not answer.done():
            self._hearing.cancel()
            raise Lost(self._what)
        if "result" not in answer.result():
            raise Failed(printable(str(answer.result().get("error")), 300))
        return answer.result()["result"]

    async def finish(self) -> None:
        """Its container then succeeds. If it is closed without this, that fails, and no later one starts."""
        await self._send(-1, "finish", ())
        await asyncio.wait([self._hearing], timeout=PATIENCE)

    async def close(self) -> None:
        self._hearing.cancel()
        await self._session.close()

    async def _send(self, number: int, name: str, arguments: object) -> None:
        await self._session.send(json.dumps([number, name, arguments]).encode() + b"\n")

    async def _hear(self) -> None:
        while (message := await self._session.hear()) is not None:
            if (answer := self._waiting.get(message.get("number"))) and not answer.done():
                answer.set_result(message)
