"""`Sandbox` and `AsyncSandbox`, with the methods for a sandbox's lifecycle."""

import builtins
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, TypedDict, Unpack

from ..api.children import CHILDREN, SPAWN, Children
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
from .base import HostPath, blocking, blocking_static, call_once, documented_as, run_blocking
from .commands import AsyncCommands, Commands
from .files import AsyncFiles, Files
from .images import AsyncImages, Images
from .network import AsyncNetwork, Network
from .snapshots import AsyncSnapshots, Snapshots
from .telemetry import AsyncTelemetry, Telemetry


class Options(TypedDict, total=False):
    """The keyword arguments of `create`."""

    title: str
    profile: str
    region: str | None
    image: str | None
    workspace: HostPath | None
    snapshot: str | None
    volumes: Mapping[str, str]
    memory: str | None
    cpus: float | None
    allow_net: Sequence[str] | None
    env: Mapping[str, str]
    secrets: Mapping[str, Mapping[str, Any]]
    lifetime: str


class CloneOptions(TypedDict, total=False):
    """The keyword arguments of `clone`."""

    title: str
    variables: bool
    same_folder: bool
    lifetime: str


class SpawnOptions(TypedDict, total=False):
    """The keyword arguments of `spawn`."""

    title: str
    image: str | None
    memory: str | None
    cpus: float | None
    lifetime: str | None
    workspace: Literal["none", "ro", "rw"]
    allow_net: Sequence[str] | None
    secrets: Sequence[str] | None
    env: Mapping[str, str]


class AsyncSandbox(AsyncCommands, AsyncFiles, AsyncTelemetry, AsyncNetwork, AsyncSnapshots, AsyncImages):
    """A sandbox, for use with asyncio. Get one from `create` or `connect`.

    It has the same methods as `Sandbox`, as coroutines, and works with `async with`.
    """

    @classmethod
    async def create(cls, name: str | None = None, **options: Unpack[Options]) -> Self:
        """Create a sandbox, and return it once it is running.

        - `name`: letters, digits, dots, hyphens and underscores. The default is a generated name.
        - `title`: what the sandbox is for.
        - `profile`: a profile in sandbox.toml.
        - `region`, `image`, `memory`, `cpus`, `allow_net`, `env`: replace the profile's settings, within the ceiling.
        - `workspace`: a folder of yours to share. It is created if it is missing. By default the sandbox has its own
          workspace.
        - `snapshot`: start with the packages and files of this snapshot.
        - `volumes`: volumes by their paths in the sandbox, such as `{"/models": "models:ro"}`.
        - `secrets`: keys that the code can use but not read, such as `{"API_KEY": {"value": key, "hosts":
          ["api.example.org"]}}`.
        - `lifetime`: a time such as `"1h"`, after which the sandbox ends, whatever is running.

        Without a `lifetime`, a named sandbox ends once it has been unused for 10 minutes, and an unnamed one ends with
        this object or this process.

        Raises `name_taken`, `unknown_profile`, `bad_settings`, `too_many`, `engine_unavailable` or `start_failed`,
        among others. The error's `hint` says what to do.
        """
        return await cls._from_status(CREATE, {**_name_and_lifetime(name), **options})

    @classmethod
    async def connect(cls, sandbox: str = "default") -> Self:
        """Connect to a running sandbox by its name, its id or its kernel's id, and return it.

        The sandbox `default` is created on first use. For any other, raises `not_found` if it is not running.
        """
        return await cls._from_status(STATUS, {"sandbox": sandbox}, is_owner=False)

    @staticmethod
    async def list() -> builtins.list[Status]:
        """Return the status of each of your sandboxes, including those of running kernels."""
        return (await call_once(LIST)).sandboxes

    @staticmethod
    async def doctor(profile: str = "default") -> Diagnosis:
        """Try to start a box with `profile` on each engine. Return the checks, with a fix for each that failed."""
        return await call_once(DOCTOR, profile=profile)

    async def status(self) -> Status:
        """Return the sandbox's state, engine, workspace, network rules and limits."""
        return await self._call(STATUS)

    async def extend(self, by: str) -> Status:
        """Postpone the sandbox's end by a time such as `"30m"`, up to the ceiling. Return its new status."""
        return await self._call(EXTEND, by=by)

    async def reset(self, *, wipe: bool = False, image: str | None = None) -> Status:
        """Stop everything that runs, and remove the installed packages and the home folder.

        - `wipe`: also empty the workspace, if it is the sandbox's own and not a folder of yours.
        - `image`: continue on this image.

        Returns the new status. Environment variables, network rules and secrets stay.
        """
        return await self._call(RESET, wipe=wipe, image=image)

    async def clone(self, name: str | None = None, **options: Unpack[CloneOptions]) -> Self:
        """Create a sandbox that starts as a copy of this one, and return it.

        - `name`, `title`, `lifetime`: as for `create`.
        - `variables`: also copy the Python kernel's variables, imports, functions and classes.
        - `same_folder`: work in the same folder of yours, instead of in a copy of the workspace.
        """
        return await self._from_status(CLONE, {"sandbox": self.id, **_name_and_lifetime(name), **options})

    async def spawn(self, name: str | None = None, **options: Unpack[SpawnOptions]) -> Self:
        """Create a child sandbox, which ends with this one, and return it.

        The profile's spawn policy must allow children. A child never gets more network or secrets than its parent.

        - `name`: the default is a number. The parent's name is put before it.
        - `title`: what the child is for.
        - `image`: one that the spawn policy lists. The default is the parent's.
        - `memory`, `cpus`, `lifetime`: the default is the most that a child may have.
        - `workspace`: the child's access to the parent's workspace. With `"none"`, it has an empty one of its own.
        - `allow_net`, `secrets`: give it only these of the parent's rules and secrets.
        - `env`: environment variables, besides the parent's.

        The `notes` in the child's status say which values were lowered. Raises `spawn_limit` if the policy has no room
        for it.
        """
        return await self._from_status(SPAWN, {"sandbox": self.id, "name": name, **options})

    async def children(self) -> Children:
        """Return this sandbox's children, and how much the spawn policy has left for more."""
        return await self._call(CHILDREN)

    async def share(self, agent: str = "*") -> Status:
        """Let an MCP client use this sandbox, and return its status.

        `agent` is the `--name` that `jupyter sandbox mcp` was started with. The default is all of your MCP clients.
        """
        return await self._call(SHARE, agent=agent)

    async def unshare(self, agent: str = "*") -> Status:
        """Stop sharing this sandbox with one MCP client, or by default with all. Return its status."""
        return await self._call(UNSHARE, agent=agent)

    async def destroy(self, *, wipe: bool = False) -> None:
        """End the sandbox, with its processes, installed packages and home folder.

        A folder of yours always stays. The sandbox's own workspace stays only if you named the sandbox and `wipe` is
        false.
        """
        await self._call(DESTROY, wipe=wipe)
        self._is_owner = False
        await self.close()

    async def close(self) -> None:
        """Disconnect. A sandbox with a name or a lifetime keeps running; any other is destroyed."""
        self._session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """Destroy the sandbox if this object created it, and disconnect."""
        with contextlib.suppress(SandboxError):  # it has ended already
            if self._is_owner:
                await self.destroy()
        await self.close()


class Sandbox(Commands, Files, Telemetry, Network, Snapshots, Images):
    """A sandbox in which to run commands and code. Get one from `create` or `connect`.

    ```python
    with Sandbox.create(allow_net=["@pip"]) as sandbox:
        print(sandbox.exec("python --version").stdout)
    ```

    Leaving the `with` block destroys a sandbox that came from `create`, `clone` or `spawn`. After `connect`, it only
    disconnects.

    Every error is a `SandboxError`, and the methods' descriptions name it by its `reason`. Any method can raise
    `bad_request` for a wrong argument, `not_found` if the sandbox has ended, and `destroyed`, `sandbox_lost` or
    `gateway_lost` if it went away during the call.

    Threads may share a `Sandbox`, and it works inside a running event loop, as in a notebook. Callbacks run on a
    background thread and must not call the sandbox's methods.
    """

    @classmethod
    @documented_as(AsyncSandbox.create)
    def create(cls, name: str | None = None, **options: Unpack[Options]) -> Self:
        return cls(run_blocking(AsyncSandbox.create(name, **options)))

    @classmethod
    @documented_as(AsyncSandbox.connect)
    def connect(cls, sandbox: str = "default") -> Self:
        return cls(run_blocking(AsyncSandbox.connect(sandbox)))

    @documented_as(AsyncSandbox.clone)
    def clone(self, name: str | None = None, **options: Unpack[CloneOptions]) -> Self:
        return type(self)(run_blocking(self._inner.clone(name, **options)))

    @documented_as(AsyncSandbox.spawn)
    def spawn(self, name: str | None = None, **options: Unpack[SpawnOptions]) -> Self:
        return type(self)(run_blocking(self._inner.spawn(name, **options)))

    children = blocking(AsyncSandbox.children)
    list = blocking_static(AsyncSandbox.list)
    doctor = blocking_static(AsyncSandbox.doctor)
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
        """Destroy the sandbox if this object created it, and disconnect."""
        run_blocking(self._inner.__aexit__())


def _name_and_lifetime(name: str | None) -> dict[str, object]:
    """Return the fields that tie an unnamed sandbox to its creator's connection."""
    return {"name": name} if name else {"name": name, "lifetime": UNTIL_DISCONNECT}
