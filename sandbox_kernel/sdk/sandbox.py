"""The SDK's two classes."""

import builtins
import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

from ..api.lifecycle import (
    CREATE,
    DESTROY,
    DOCTOR,
    EXTEND,
    LIST,
    RESET,
    SHARE,
    STATUS,
    UNSHARE,
    UNTIL_DISCONNECT,
    Diagnosis,
    Status,
)
from ..api.snapshots import CLONE
from ..errors import SandboxError
from .base import blocking, blocking_static, call_once, run_blocking
from .commands import AsyncCommands, Commands
from .exposure import AsyncExposure, Exposure
from .family import AsyncFamily, Family
from .files import AsyncFiles, Files
from .images import AsyncImages, Images
from .network import AsyncPolicy, Policy
from .ports import AsyncPreviews, Previews
from .setup import AsyncSetUp, SetUp
from .snapshots import AsyncState, State
from .telemetry import AsyncInsight, Insight


class Options(TypedDict, total=False):
    title: str
    profile: str
    region: str | None
    image: str | None
    workspace: str | os.PathLike[str] | None
    snapshot: str | None
    volumes: Mapping[str, str]
    memory: str | None
    cpus: float | None
    allow_net: Sequence[str] | None
    env: Mapping[str, str]
    secrets: Mapping[str, Mapping[str, Any]]
    lifetime: str


class CloneOptions(TypedDict, total=False):
    title: str
    variables: bool
    same_folder: bool
    lifetime: str


class AsyncSandbox(
    AsyncCommands,
    AsyncExposure,
    AsyncPreviews,
    AsyncFiles,
    AsyncSetUp,
    AsyncInsight,
    AsyncPolicy,
    AsyncState,
    AsyncImages,
    AsyncFamily,
):
    """A sandbox, for asyncio. Get one from `create` or `connect`."""

    @classmethod
    async def create(cls, name: str | None = None, **options: Unpack[Options]) -> Self:
        """Create a sandbox.

        A `lifetime` such as "1h" ends it then, whatever is running. Without one, a named sandbox ends once it has been
        unused for 10 minutes, and any other ends with this object or this process.
        """
        return await cls._obtain(CREATE, {**_named(name), **options})

    @classmethod
    async def connect(cls, sandbox: str = "default") -> Self:
        """To a running one, by its name, its id or its kernel's id. `default` is created on first use."""
        return await cls._obtain(STATUS, {"sandbox": sandbox}, is_own=False)

    @staticmethod
    async def list() -> builtins.list[Status]:
        """All your sandboxes."""
        return (await call_once(LIST)).sandboxes

    @staticmethod
    async def doctor(profile: str = "default") -> Diagnosis:
        """Start a box on each engine, and say what to fix."""
        return await call_once(DOCTOR, profile=profile)

    async def status(self) -> Status:
        """Its engine, folder, network and limits."""
        return await self._call(STATUS)

    async def extend(self, by: str) -> Status:
        """Give it more time, such as "30m"."""
        return await self._call(EXTEND, by=by)

    async def reset(self, *, wipe: bool = False, image: str | None = None) -> Status:
        """Stop all that runs, and remove what was installed. `wipe` empties a workspace that is its own."""
        return await self._call(RESET, wipe=wipe, image=image)

    async def clone(self, name: str | None = None, **options: Unpack[CloneOptions]) -> Self:
        """A new sandbox that begins as a copy of this one. Its lifetime is as for `create`."""
        return await self._obtain(CLONE, {"sandbox": self.id, **_named(name), **options})

    async def share(self, agent: str = "*") -> Status:
        """Let an AI agent use it: any of yours by default."""
        return await self._call(SHARE, agent=agent)

    async def unshare(self, agent: str = "*") -> Status:
        """Take it back from an agent, or from all."""
        return await self._call(UNSHARE, agent=agent)

    async def destroy(self, *, wipe: bool = False) -> None:
        """End it. A folder of yours stays. Its own workspace stays only if it has a name and is not wiped."""
        await self._call(DESTROY, wipe=wipe)
        self._is_own = False
        await self.close()

    async def close(self) -> None:
        """Disconnect. A sandbox with a name or a lifetime keeps running; any other is destroyed."""
        self._session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """Destroys one that was created here, and lets go of any other."""
        with contextlib.suppress(SandboxError):  # it has ended already
            if self._is_own:
                await self.destroy()
        await self.close()


class Sandbox(Commands, Exposure, Previews, Files, SetUp, Insight, Policy, State, Images, Family):
    """A sandbox. Get one from `create` or `connect`. Threads may share it."""

    @classmethod
    def create(cls, name: str | None = None, **options: Unpack[Options]) -> Self:
        """Create a sandbox.

        A `lifetime` such as "1h" ends it then, whatever is running. Without one, a named sandbox ends once it has been
        unused for 10 minutes, and any other ends with this object or this process.
        """
        return cls(run_blocking(AsyncSandbox.create(name, **options)))

    @classmethod
    def connect(cls, sandbox: str = "default") -> Self:
        """To a running one, by its name, its id or its kernel's id. `default` is created on first use."""
        return cls(run_blocking(AsyncSandbox.connect(sandbox)))

    def clone(self, name: str | None = None, **options: Unpack[CloneOptions]) -> Self:
        """A new sandbox that begins as a copy of this one. Its lifetime is as for `create`."""
        return type(self)(run_blocking(self._inner.clone(name, **options)))

    list = staticmethod(blocking_static(AsyncSandbox.list))
    doctor = staticmethod(blocking_static(AsyncSandbox.doctor))
    status = blocking(AsyncSandbox.status)
    extend = blocking(AsyncSandbox.extend)
    reset = blocking(AsyncSandbox.reset)
    share = blocking(AsyncSandbox.share)
    unshare = blocking(AsyncSandbox.unshare)
    destroy = blocking(AsyncSandbox.destroy)
    close = blocking(AsyncSandbox.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Destroys one that was created here, and lets go of any other."""
        run_blocking(self._inner.__aexit__())


def _named(name: str | None) -> dict[str, object]:
    return {"name": name} if name else {"name": name, "lifetime": UNTIL_DISCONNECT}
