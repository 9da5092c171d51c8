"""Syncing after an operation, so that its caller finds what it wrote."""

import contextlib
from collections import deque
from collections.abc import Awaitable, Callable

from ...api import commands
from ...api.messages import Event
from ...errors import SandboxError
from .scheduler import WorkspaceSync

_ABOUT_JOBS = {operation.name for operation in (commands.KILL, commands.LOGS, commands.PS, commands.TERMINATE)}
"""These ask for no box, but their callers learn how far a job has come."""
_WRITING = {"exec", "run-code", "write", "write-bytes", "mv", "upload", "git-clone", "git-checkout", "git-pull"}


async def and_sync(
    keeper: WorkspaceSync,
    name: str,
    request: object,
    work: Awaitable[object],
    emit: Callable[[Event], Awaitable[None]] | None,
) -> object:
    """What the sync has to say goes with the reply if that has `notices`, and to `emit` if nobody waits for those."""
    said: deque[str] = deque(maxlen=20)
    uses, result, failure = keeper.uses, None, None
    with keeper.telling(said.append):
        try:
            async with keeper.writing() if name in _WRITING else contextlib.nullcontext():
                result = await work
        except SandboxError as error:
            failure = error
        if keeper.uses != uses or name in _ABOUT_JOBS:
            await keeper.sync()
    notices = getattr(result, "notices", None)
    for text in said if emit else ():
        if notices is not None:
            notices.append(text)
        if emit and (notices is None or getattr(request, "stream", False)):
            await emit(Event(progress=f"[sandbox] {text}"))
    if failure:
        raise failure
    return result
