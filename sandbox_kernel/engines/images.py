"""The seam for making and keeping images, which only some engines have."""

import asyncio
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import SandboxError
from ..text import format_size

if TYPE_CHECKING:
    from .base import Box, Limits, Mount, Progress

T = TypeVar("T")

_LOOK_EVERY = 2

OWN_IMAGE_PREFIX = "localhost/sandbox-kernel-"
"""How the names that we choose begin. No registry has these."""

OnOutput = Callable[[bytes], Awaitable[None]]
TarMembers = Callable[[], Iterator[bytes]]
"""Those of a tar file, without its end. It is run in a thread, and maybe more than once."""


@dataclass(frozen=True)
class Image:
    id: str
    names: tuple[str, ...] = ()
    size: int = 0
    config: Mapping[str, Any] = field(default_factory=dict)
    """As the OCI specification has it."""

    @property
    def labels(self) -> Mapping[str, str]:
        return self.config.get("Labels") or {}

    @property
    def env(self) -> dict[str, str]:
        return {name: value for name, _, value in (entry.partition("=") for entry in self.config.get("Env") or ())}


@dataclass(frozen=True)
class BuildStep:
    """A command whose changes to an image are kept. It runs as the image's user, who may be root."""

    argv: Sequence[str]
    files: TarMembers
    """For the run folder, and by their paths from there. They are not kept."""
    network: "Box"
    """It shares this box's loopback, and has no other network."""
    names: Sequence["Mount"]
    """That box's hosts and resolv.conf, if they are mounts."""
    runtime: str | None
    limits: "Limits"
    room: int
    """How much it may write."""


class ImageDrafts(ABC):
    """Images with no name. All that no named one rests on is removed with this, or by `Engine.sweep`."""

    @abstractmethod
    async def apply_instructions(
        self, base: Image | None, lines: Sequence[str], arguments: Mapping[str, str], context: TarMembers | None
    ) -> Image:
        """Carry out instructions of a Containerfile that run nothing. With no base, it begins empty."""

    @abstractmethod
    async def run(self, base: Image, step: BuildStep, on_output: OnOutput) -> Image | int:
        """A number is the status with which it failed."""

    @abstractmethod
    async def save(
        self, base: Image, name: str, labels: Mapping[str, str], config: Mapping[str, Any], files: TarMembers | None
    ) -> Image:
        """With these keys of its `config` changed, and these files added. The name moves at a stroke."""


class Images(ABC):
    """Those of one place. What is not a coroutine blocks."""

    engine: str
    place: str
    default_runtime: str

    @abstractmethod
    def find(self, name: str) -> Image | None: ...

    @abstractmethod
    def with_label(self, key: str, value: str) -> list[Image]:
        """Those that have names."""

    @abstractmethod
    def is_in_use(self, image: Image) -> bool:
        """Whether any container has it, ours or not."""

    @abstractmethod
    def tag(self, image: Image, name: str) -> None: ...

    @abstractmethod
    def remove(self, name: str) -> bool:
        """With its last name, the image goes. False if a container keeps it."""

    @abstractmethod
    def shares_network(self, runtime: str | None) -> bool:
        """Whether a step on that runtime really reaches its `network`. If not, it has none."""

    @abstractmethod
    def image_of(self, box: "Box") -> Image:
        """The one that a running box started from, whatever has its name by now."""

    @abstractmethod
    def scan(self, image: Image, looks: Callable[[Iterable[bytes]], bool]) -> bool:
        """What `looks` makes of an archive of all its layers."""

    @abstractmethod
    def written_bytes(self, builder: "Box") -> int:
        """What a builder box has added to its image so far."""

    @abstractmethod
    def save_builder(self, builder: "Box", base: Image, name: str, labels: Mapping[str, str]) -> Image:
        """Make an image of a running builder box."""

    @abstractmethod
    async def fetch(self, name: str, progress: "Progress") -> Image:
        """If it is missing, the engine pulls it, by a network of its own that no rule of ours covers."""

    @abstractmethod
    def drafts(self) -> AbstractAsyncContextManager[ImageDrafts]: ...


def text_member(path: str, text: str) -> bytes:
    member, data = tarfile.TarInfo(path.lstrip("/")), text.encode()
    member.size = len(data)
    return member.tobuf() + data + bytes(-len(data) % tarfile.BLOCKSIZE)


async def limit_writes(room: int, written: Callable[[], int], work: Awaitable[T]) -> T:
    """End the work once it has written too much. No engine enforces that, so it is looked at now and then."""
    working = asyncio.ensure_future(work)
    try:
        while True:
            is_over = (await asyncio.wait([working], timeout=_LOOK_EVERY))[0]
            if is_over and working.exception():
                return working.result()
            if await asyncio.to_thread(written) > room:
                message = f"The image would grow by more than the {format_size(max(room, 0))} that it may."
                raise SandboxError("too_large", message, "Add less to it, or raise `disk` in sandbox.toml.")
            if is_over:
                return working.result()
    finally:
        working.cancel()
        await asyncio.gather(working, return_exceptions=True)
