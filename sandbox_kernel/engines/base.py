"""The seam between the gateway and an engine."""

import asyncio
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

from ..api import shared_gateway as s
from ..errors import SandboxError
from ..policy.folders import between, outermost, within
from ..policy.gpus import Gpus
from ..policy.hosts import Endpoint
from ..policy.regions import Region
from ..text import TailBuffer
from ..wire.aio import Channel
from .images import Images

Progress = Callable[[str], object]
RUN_FOLDER_SIZE = 16 << 20


@dataclass(frozen=True)
class Mount:
    source: str
    target: str
    writable: bool = False
    owned: bool = False
    """The user's own files, which the guest sees as its own."""
    descriptor: int | None = field(default=None, compare=False)
    """The source, held open. An engine that can, mounts this rather than whatever the path now names."""
    below: str | None = None
    """For an overlay: the folder that shows wherever the source has nothing. `work`, beside the source, is empty."""


@dataclass(frozen=True)
class Device:
    source: str
    target: str


@dataclass(frozen=True)
class Volume:
    """A folder that the engine keeps for the sandbox, from box to box. It begins empty, and as the guest's own."""

    name: str
    """One volume may have several targets."""
    target: str
    writable: bool = True


def volume_folders(volumes: Collection[Volume]) -> list[str]:
    """Each volume's name, and below that the way to each mount point inside it, which an engine would make for root."""
    found = {volume.name for volume in volumes}
    for outer, inner in ((outer, inner) for outer in volumes for inner in volumes):
        if inner.target != outer.target and within(inner.target, outer.target):
            way = (*between(outer.target, inner.target), inner.target)
            found |= {f"{outer.name}/{posixpath.relpath(path, outer.target)}" for path in way}
    return sorted(found)


@dataclass(frozen=True)
class Capabilities:
    mount: bool = True
    """Whether a box can be given this machine's files. If not, its spec has `volumes` and `etc`, and no `mounts`."""
    place: str = ""
    """Where its volumes are. Those of another place are other volumes, whatever their names."""
    key_files: tuple[str, ...] = ()
    """What gives control of the engine, and so must be out of every guest's reach."""
    shared: tuple[str, ...] = ()
    """Folders of this machine that it can mount even so. A spec with `volumes` may have `mounts` from inside them."""
    memory: int | None = None
    cpus: int | None = None
    """All that the machine has on which its boxes run, if that is known. It may be a virtual one."""
    file_sharing: bool = False
    """Whether a spec with `volumes` may have read-only `mounts` even so, as in a virtual machine on this one."""


@dataclass(frozen=True)
class Mask:
    """An empty stand-in for a file or folder that a mount would otherwise show."""

    target: str
    is_folder: bool
    hidden: str = field(default="", compare=False)
    """Its path on the host."""


@dataclass(frozen=True)
class Overmount:
    """A mount to add to a running box, over what has taken the place of a protected or hidden file."""

    target: str
    inode: int
    """What must be at the target."""
    how: Literal["read-only", "empty file", "empty folder", "stand-in"]
    source: str = ""
    """For a stand-in: the host's file to show instead. It goes over any regular file, even another stand-in."""


@dataclass(frozen=True)
class Counters:
    """How often the limits have acted. None is unknown."""

    memory_kills: int | None = None
    process_refusals: int | None = None


@dataclass(frozen=True)
class Usage:
    """Of one box, as the host sees it."""

    cpu_seconds: float
    """Since it started."""
    memory: int
    processes: int | None
    """None where the box has a kernel of its own, since the host then sees that kernel's threads."""
    estimated: frozenset[str] = frozenset()
    """Those of cpu, memory and processes that no control group counts."""


@dataclass(frozen=True)
class Limits:
    memory: int
    cpus: float
    processes: int


@dataclass(frozen=True)
class BoxSpec:
    """All that the guest may see. A box has no network. Only a builder has a writable root, or privileges."""

    image: str | None
    """None starts from an empty root, which the mounts and links fill from the host."""
    runtime: str | None
    command: tuple[str, ...]
    mounts: tuple[Mount, ...]
    masks: tuple[Mask, ...]
    symlinks: tuple[tuple[str, str], ...]
    """Links in the root folder, as (path, what it points to)."""
    limits: Limits
    volumes: tuple[Volume, ...] = ()
    etc: Mapping[str, str] = field(default_factory=dict)
    """Texts to take the place of these files in the image's /etc."""
    builder: bool = False
    """Whether it runs as root, and may change its root folder for `Images.keep`. It then has no mounts or volumes."""
    ids: tuple[int, int] | None = None
    """The guest's user and group, where it has both volumes and mounts."""
    devices: tuple[Device, ...] = ()
    """This machine's GPUs. Their driver is among the mounts."""
    gpus: Gpus = field(default_factory=Gpus)
    """Those for the engine to find, where it runs on another machine."""

    def layout(self) -> list[Mount | Mask]:
        """In the order to apply them: each after whatever it lies inside."""
        return sorted((*self.mounts, *self.masks), key=lambda item: item.target.count("/"))


@dataclass(frozen=True)
class BoxContext:
    """Where a box is being started, and for whom."""

    gateway: str
    box: str
    folder: Path
    """The gateway's runtime folder. `Engine.sweep` gets it too, so notes for that can go here."""
    env: Mapping[str, str]
    """The caller's values of `Engine.variables`."""
    region: Region = field(default_factory=Region)
    sandbox: str = ""


class EngineUnavailable(SandboxError):
    """The engine cannot run this box on this machine. Another might."""

    def __init__(self, message: str, hint: str) -> None:
        super().__init__("engine_unavailable", message, hint)


class Box(ABC):
    """A started command and the stream to it."""

    engine: str
    isolation: str
    handle: str = ""
    """What its engine's `Images` know it by."""
    enforced: frozenset[str] = frozenset()
    """The fields of `Limits` that the kernel enforces. The rest are best effort."""
    process_rlimit: bool = False
    """Whether the agent should cap processes by RLIMIT_NPROC, which here counts this box alone."""
    dies_of_processes: bool = False
    """Whether too many processes can end the whole box, with no word of why."""
    has_interface: bool = False
    """Whether the guest sees a network interface besides loopback. The engine has then proved that it leads nowhere."""
    has_host_inodes: bool = True
    """Whether the guest sees the host's device and inode numbers, by which its mounts can be checked."""
    has_pinned_mounts: bool = False
    """Whether mounts were made from their descriptors, and so need no such check."""
    has_new_volumes: bool = False
    """Whether its volumes had to be made, if the engine can lose them by itself."""
    last_usage: Usage | None = None
    """Read by `stop` before it ends anything, if that can be done at once."""
    ended_because: str | None = None
    """Set before `read` returns b"", if the engine knows. It goes after "The sandbox stopped because"."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader = reader
        self.writer = writer
        self.stderr = TailBuffer()

    async def read(self) -> bytes:
        """The next bytes of the command's stdout, or b"" once it has gone."""
        try:
            return await self.reader.read(256 * 1024)
        except OSError:
            return b""

    async def started(self) -> None:  # noqa: B027
        """Called once, when the command has shown that it runs."""

    def overmount(self, covers: Sequence[Overmount]) -> bool:
        """Blocks. False if this box cannot take new mounts."""
        return False

    def prepare_hot_mount(self) -> bool:
        """Blocks. Whether `attach` can work here."""
        return False

    def hot_mount(self, layout: Sequence[Mount | Mask]) -> bool:
        """Blocks. Add these, in order, as if the box had started with them. Once only. If False, stop the box."""
        return False

    def is_outdated(self) -> bool:
        """Blocks. Whether its image's name has come to mean another image."""
        return False

    def open_low_ports(self) -> bool:
        """Blocks. Whether the guest may now listen below port 1024, as its name server must."""
        return True

    def deleted_bytes(self, devices: Sequence[int]) -> int:
        """Blocks. The space on these devices that the box's deleted files still take, as far as can be seen."""
        return 0

    def written_bytes(self) -> int | None:
        """Blocks. No less than what the box has written to files, or None if that cannot be seen."""
        return None

    def usage(self) -> Usage | None:
        """Blocks. None once it has gone."""
        return None

    def counters(self) -> Counters:
        """Only what costs next to nothing to find out."""
        return Counters()

    @abstractmethod
    def explain_failure(self) -> SandboxError | None:
        """Called after `stop` if the command never answered: the cause, if it lies with the engine."""

    @abstractmethod
    async def memory_kills(self) -> int:
        """How many processes the memory limit has ended so far. Still answers after `stop`."""

    @abstractmethod
    async def stop(self) -> None:
        """End every process and free all that the box holds, whatever the guest does. Called once.

        An engine's own record of the box may last until `Engine.finish`.
        """


class RemoteBox(Box):
    """A box that another gateway runs. That gateway also makes the box's connections, under its own rules.

    The gateway's network attaches itself to any box of this class. Other engines need not know of it.
    """

    has_lost_its_files: bool = False
    """True if an earlier box of this sandbox had volumes, and they have been removed since."""
    on_news: Callable[[s.RemoteEvent], object] = staticmethod(lambda news: None)
    """Set by the gateway. The box calls it with each notice or change of policy from the other gateway."""

    @abstractmethod
    async def dial(self, endpoint: Endpoint) -> tuple[Channel, s.DialResult]:
        """Ask the other gateway for a connection, and return it with the answer. Raise OSError if there is none."""

    @abstractmethod
    def report_blocked(self, subject: str) -> None:
        """Report a connection that this gateway has blocked, for the other gateway's audit log."""


class Engine(ABC):
    name: ClassVar[str]
    runs_images: ClassVar[bool] = False
    """Whether it takes a named image and a runtime."""
    is_automatic: ClassVar[bool] = True
    """Whether "auto" may choose it. If not, only a profile or a region that names it does."""
    may_make_images: ClassVar[bool] = True
    """False if it is known without asking that `images` has none."""
    supports_overlays: ClassVar[bool] = False
    """Whether it may take a mount with a `below`. Only trying shows whether the disk and the kernel do."""
    supports_hot_mount: ClassVar[bool] = False
    """Whether a box may take its folders after it has started. `Box.prepare_hot_mount` says whether it does."""
    env_names: ClassVar[tuple[str, ...]]
    """The caller's variables that say where to find this engine."""

    def is_present(self, variables: Mapping[str, str]) -> bool:
        """Blocks, briefly. Whether there is anything here to try. It starts nothing and connects to nothing."""
        return False

    def warm_up(self) -> None:  # noqa: B027
        """Blocks. Find out now what the first start would have to."""

    def capabilities(self, region: Region, variables: Mapping[str, str], folder: Path) -> Capabilities:
        """May block. The arguments are as in `BoxContext`."""
        return Capabilities()

    def images(self, site: BoxContext) -> Images | None:
        """May block. None if it has no way to make any."""
        return None

    def discard_volumes(self, site: BoxContext, volumes: Collection[str]) -> None:  # noqa: B027
        """Blocks. Remove these of the sandbox's volumes. No box of it is running."""

    def finish(self) -> None:  # noqa: B027
        """Blocks until it has tidied up after the boxes that have stopped."""

    def release_volumes(self, site: BoxContext, spared: Collection[str]) -> list[str]:
        """Blocks. The sandbox has ended: remove its volumes. Returns where the user finds those that were spared."""
        return []

    @abstractmethod
    async def start(self, spec: BoxSpec, site: BoxContext, progress: Progress) -> Box:
        """Start `spec.command`. On an error or on cancellation, leave nothing behind."""

    def sweep_boxes(self, gateway: str, folder: Path) -> None:  # noqa: B027
        """Blocks. Of what a gateway left, remove the boxes and keep the volumes. It is that gateway, started again."""

    @abstractmethod
    def sweep(self, gateway: str, folder: Path) -> None:
        """Remove what a dead gateway left. It may block, and may run twice at once."""


_SCRATCH = "/tmp"


def writable_mount_parents(spec: BoxSpec) -> list[str]:
    """Return the holder folders that must be made read-only, or what is written there would vanish.

    These are the ones below /tmp. All others lie in the box's root, which is read-only already.
    """
    tops = outermost([*(mount.target for mount in spec.mounts), *(volume.target for volume in spec.volumes)])
    return sorted({folder for top in tops for folder in between(_SCRATCH, top)})


class EngineRepairable(EngineUnavailable):
    def __init__(self, message: str, hint: str, commands: Sequence[list[str]]) -> None:
        super().__init__(message, f"{hint} `jupyter sandbox doctor --fix` offers to do that." if commands else hint)
        self.commands = list(commands)
        """For root to run, in order."""
