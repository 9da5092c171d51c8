"""The seam for building and storing images. It is optional: see `ImageEngine`."""

import asyncio
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..errors import SandboxError
from ..text import format_size
from .base import Box, BoxContext, Engine, Limits, Mount, Progress

T = TypeVar("T")

_SIZE_CHECK_INTERVAL = 2

OWN_IMAGE_PREFIX = "localhost/sandbox-kernel-"
"""The start of the names of images that we build. No registry has these names."""

OnOutput = Callable[[bytes], Awaitable[None]]
TarMembers = Callable[[], Iterator[bytes]]
"""A function that yields a tar file without its end marker. It runs in a thread, perhaps more than once."""


@dataclass(frozen=True)
class Image:
    """An image that an engine has stored."""

    id: str
    names: tuple[str, ...] = ()
    size: int = 0
    config: Mapping[str, Any] = field(default_factory=dict)
    """The image's configuration, in the format of the OCI specification."""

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
    """Files for `RUN_FOLDER`, with paths relative to it. They do not stay in the image."""
    network: Box
    """The box whose loopback interface the step shares. The step has no other network."""
    dns_files: Sequence[Mount]
    """That box's /etc/hosts and /etc/resolv.conf, if they are mounts."""
    runtime: str | None
    limits: Limits
    max_bytes: int
    """The most that the step may write."""


class ImageDrafts(ABC):
    """The unnamed, intermediate images of one build.

    Drafts that no named image is based on are removed when `Images.drafts` exits, or by `Engine.sweep`.
    """

    @abstractmethod
    async def apply_instructions(
        self, base: Image | None, lines: Sequence[str], arguments: Mapping[str, str], context: TarMembers | None
    ) -> Image:
        """Apply Containerfile instructions that run no code. With no base, start from an empty image."""

    @abstractmethod
    async def run(self, base: Image, step: BuildStep, on_output: OnOutput) -> Image | int:
        """Run a step on top of `base`. Return the new draft, or the exit status if the step failed."""

    @abstractmethod
    async def save(
        self, base: Image, name: str, labels: Mapping[str, str], config: Mapping[str, Any], files: TarMembers | None
    ) -> Image:
        """Store `base` under a name, with these labels, `config` keys and files added. The name moves atomically."""


class Images(ABC):
    """The images of one engine in one place. Methods that are not coroutines block; call them in a thread."""

    engine: str
    place: str
    """As `Capabilities.place`."""
    default_runtime: str

    @abstractmethod
    def find(self, name: str) -> Image | None:
        """Return the image with this name or id, or None. This never pulls."""

    @abstractmethod
    def with_label(self, key: str, value: str) -> list[Image]:
        """Return the named images that have this label."""

    @abstractmethod
    def is_in_use(self, image: Image) -> bool:
        """Return True if any container uses the image, even one that is not ours."""

    @abstractmethod
    def tag(self, image: Image, name: str) -> None:
        """Give the image one more name."""

    @abstractmethod
    def remove(self, name: str) -> bool:
        """Remove a name, and the image with its last name. Return False if a container still uses the image."""

    @abstractmethod
    def shares_network(self, runtime: str | None) -> bool:
        """Return True if a step on this runtime can use `BuildStep.network`. If not, the step has no network."""

    @abstractmethod
    def image_of(self, box: Box) -> Image:
        """Return the image that a running box started from, even if its name has moved to another since."""

    @abstractmethod
    def scan(self, image: Image, scanner: Callable[[Iterable[bytes]], bool]) -> bool:
        """Pass the decompressed contents of all the image's layers to `scanner`, and return its result."""

    @abstractmethod
    def written_bytes(self, builder: Box) -> int:
        """Return how much a builder box has added to its image so far."""

    @abstractmethod
    def save_builder(self, builder: Box, base: Image, name: str, labels: Mapping[str, str]) -> Image:
        """Save the root folder of a running builder box as a named image."""

    @abstractmethod
    async def fetch(self, name: str, progress: Progress) -> Image:
        """Return the image, and pull it if it is missing. A pull uses the engine's network, outside our rules."""

    @abstractmethod
    def drafts(self) -> AbstractAsyncContextManager[ImageDrafts]:
        """Open the drafts of one build."""


class ImageEngine(Engine):
    """An engine that can build and store images, as well as run them."""

    runs_images = True

    @abstractmethod
    def images(self, context: BoxContext) -> Images:
        """Return the image store for this region. Raise EngineUnavailable if it cannot be reached."""


def text_member(path: str, text: str) -> bytes:
    """Return a tar member that holds this text."""
    member = tarfile.TarInfo(path.lstrip("/"))
    data = text.encode()
    member.size = len(data)
    return member.tobuf() + data + bytes(-len(data) % tarfile.BLOCKSIZE)


async def limit_writes(max_bytes: int, written: Callable[[], int], work: Awaitable[T]) -> T:
    """Await `work`, but cancel it and raise SandboxError once `written()` exceeds `max_bytes`.

    No engine can enforce such a limit, so `written` is polled in a thread.
    """
    task = asyncio.ensure_future(work)
    try:
        while True:
            await asyncio.wait([task], timeout=_SIZE_CHECK_INTERVAL)
            is_done = task.done()
            if is_done and task.exception():
                return task.result()
            if await asyncio.to_thread(written) > max_bytes:
                message = f"The image would grow by more than the {format_size(max(max_bytes, 0))} that it may."
                raise SandboxError("too_large", message, "Add less to it, or raise `disk` in sandbox.toml.")
            if is_done:
                return task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
