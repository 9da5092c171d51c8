"""The seam between the gateway and an engine.

An engine runs one command in a confined place, called a box, and gives the gateway a byte stream to that command.
Kernels, files and the network all travel on this stream, so an engine knows nothing of them.

A minimal engine is two classes:

- an `Engine` with a `name` and `start`;
- a `Box` with `engine`, `isolation` and `stop`, made from a reader of the command's stdout and a writer to its stdin.

The other members have defaults that fit a simple engine: one that is always there, runs only the `host` image on this
machine, and mounts the host's own files. An engine that can also build images derives from `images.ImageEngine`.
CONTRIBUTING.md says how to register an engine and test it.

The life of a box:

- The gateway calls `Engine.start`, which runs `BoxSpec.command` and returns a `Box`.
- It sends the guest agent through `Box.writer`, and waits for the agent's greeting from `Box.read`.
- If the greeting comes, it calls `Box.started`. No untrusted code has run yet. If not, it calls `Box.stop` and then
  `Box.explain_failure`.
- It uses the stream and the optional methods until `Box.read` returns b"" or it has no more use for the box.
- It calls `Box.stop`, exactly once.

Coroutines run on the gateway's event loop and must not block it. Plain methods are called in a thread and may block,
unless their docstring says otherwise.
"""

import asyncio
import itertools
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

from ..api import shared_gateway as s
from ..errors import SandboxError
from ..policy.folders import between, outermost, within
from ..policy.host_resources import Gpus
from ..policy.hosts import Endpoint
from ..policy.regions import Region
from ..text import TailBuffer
from ..wire.aio import Channel

Progress = Callable[[str], object]
"""A callback that shows the user one line about a slow start. Call it on the event loop."""
RUN_FOLDER_SIZE = 16 << 20

# A later gateway's sweep finds containers, pods and volumes by these labels.
GATEWAY_LABEL = "sandbox-kernel.gateway"
SANDBOX_LABEL = "sandbox-kernel.sandbox"
NO_GPUS = "NVIDIA_VISIBLE_DEVICES", "void"
"""An environment variable and its value. Without it, an image could ask NVIDIA's runtime for every GPU."""


def is_gvisor(runtime: str) -> bool:
    return "runsc" in runtime or "gvisor" in runtime


@dataclass(frozen=True)
class Mount:
    """A file or folder of the host (`source`) that appears in the box at `target`."""

    source: str
    target: str
    writable: bool = False
    owned: bool = False
    """True for the user's own files. The guest must appear to own them."""
    descriptor: int | None = field(default=None, compare=False)
    """An open descriptor of the source. Prefer it to the path, which may name another file by now."""
    below: str | None = None
    """The lower folder of an overlay, or None for a plain mount. An empty folder `work` lies beside `source`."""


@dataclass(frozen=True)
class Device:
    """A device file of the host (`source`) that appears in the box at `target`."""

    source: str
    target: str


@dataclass(frozen=True)
class Volume:
    """A folder that the engine keeps for a sandbox from box to box. It starts empty and belongs to the guest."""

    name: str
    """Unique within the sandbox. Several `Volume`s with the same name show one folder at several targets."""
    target: str
    writable: bool = True


def volume_folders(volumes: Collection[Volume]) -> list[str]:
    """List the folders to create for these volumes, as paths that start with a volume's name.

    The list includes the folders that lead to a volume mounted inside another. If the container runtime created them,
    they would belong to root.
    """
    folders = {volume.name for volume in volumes}
    for outer, inner in itertools.product(volumes, repeat=2):
        if inner.target != outer.target and within(inner.target, outer.target):
            paths = (*between(outer.target, inner.target), inner.target)
            folders |= {f"{outer.name}/{posixpath.relpath(path, outer.target)}" for path in paths}
    return sorted(folders)


@dataclass(frozen=True)
class Capabilities:
    """What an engine can do in one region. Planning reads this to decide between mounts and volumes."""

    mount: bool = True
    """True if a box can mount the host's files. If False, its spec has `volumes` and `etc` in place of `mounts`."""
    place: str = ""
    """Where the volumes are kept. Volumes in different places are different, even if their names are equal."""
    key_files: tuple[str, ...] = ()
    """Host files that give control of the engine. The gateway keeps them out of every guest's reach."""
    shared: tuple[str, ...] = ()
    """Host folders that can be mounted although `mount` is False."""
    memory: int | None = None
    """The total memory of the machine, perhaps a virtual one, that runs the boxes. None if unknown."""
    cpus: int | None = None
    """The number of CPUs of that machine. None if unknown."""
    file_sharing: bool = False
    """True if read-only mounts work although `mount` is False, as in a virtual machine on the host."""


@dataclass(frozen=True)
class Mask:
    """An empty, read-only file or folder that hides what a mount would show at `target`."""

    target: str
    is_folder: bool
    hidden: str = field(default="", compare=False)
    """The host path of the hidden file or folder."""


@dataclass(frozen=True)
class Overmount:
    """A mount to add to a running box, because a protected or hidden file was replaced on the host."""

    target: str
    inode: int
    """The inode number that must be at `target`. The mount fails if another file is there."""
    how: Literal["read-only", "empty file", "empty folder", "stand-in"]
    source: str = ""
    """For "stand-in": the host file to show. It goes over any regular file, even an earlier stand-in."""


@dataclass(frozen=True)
class Counters:
    """How often a box has hit its limits. None means unknown."""

    memory_kills: int | None = None
    process_refusals: int | None = None


@dataclass(frozen=True)
class Usage:
    """The resources that one box uses, as measured from outside it."""

    cpu_seconds: float
    """The total since the box started."""
    memory: int
    """In bytes, without the file cache."""
    processes: int | None
    """Processes and threads. None if the box has its own kernel, since the host then sees that kernel's threads."""
    estimated: frozenset[str] = frozenset()
    """Those of "cpu", "memory" and "processes" that no cgroup counts."""


@dataclass(frozen=True)
class Limits:
    """The most that a box may use: bytes of memory, CPUs, and processes including threads."""

    memory: int
    cpus: float
    processes: int


@dataclass(frozen=True)
class BoxSpec:
    """Everything that a box gets. The engine must show the guest nothing else.

    Every box has a loopback interface and no other network. It has /proc, a minimal /dev, and empty, writable /tmp,
    /dev/shm and `RUN_FOLDER`. Its root folder is read-only and it has no privileges, unless it is a `builder`.
    """

    image: str | None
    """The image's name. None means an empty root, which `mounts` and `symlinks` fill from the host."""
    runtime: str | None
    """The container runtime, such as gVisor's. None means the engine's default."""
    command: tuple[str, ...]
    """The program and its arguments. It must become PID 1, with its stdin and stdout on the box's stream."""
    mounts: tuple[Mount, ...]
    masks: tuple[Mask, ...]
    symlinks: tuple[tuple[str, str], ...]
    """Symlinks to create in the root folder, as (path, destination)."""
    limits: Limits
    volumes: tuple[Volume, ...] = ()
    etc: Mapping[str, str] = field(default_factory=dict)
    """Files that replace those in the image's /etc, as text by file name."""
    builder: bool = False
    """True to run as root with a writable root folder, for `Images.save_builder`. It has no mounts or volumes."""
    ids: tuple[int, int] | None = None
    """The guest's uid and gid, if the spec has both volumes and mounts."""
    devices: tuple[Device, ...] = ()
    """The host's GPUs. Their driver is among the mounts."""
    gpus: Gpus = field(default_factory=Gpus)
    """The GPUs for the engine to find, if it runs boxes on another machine."""

    def layout(self) -> list[Mount | Mask]:
        """Return the mounts and masks in the order to apply them: each after the one that contains it."""
        return sorted((*self.mounts, *self.masks), key=lambda item: item.target.count("/"))


@dataclass(frozen=True)
class BoxContext:
    """Where a box is started, and for which gateway and sandbox."""

    gateway: str
    """The gateway's id. Label what you create with it, so that `Engine.sweep` can find it."""
    box: str
    """The box's id, unique within the gateway. Empty in calls that concern no single box."""
    folder: Path
    """The gateway's private runtime folder. `Engine.sweep` gets it too, so notes for the sweep go here."""
    env: Mapping[str, str]
    """The caller's values of `Engine.env_names`. Use these, and not the gateway's own environment."""
    region: Region = field(default_factory=Region)
    sandbox: str = ""
    """The sandbox's id. Volumes belong to it."""


class EngineUnavailable(SandboxError):
    """The engine cannot run this box here. With engine = "auto", the gateway tries the next engine."""

    def __init__(self, message: str, hint: str) -> None:
        super().__init__("engine_unavailable", message, hint)


class Box(ABC):
    """A started command and the stream to it.

    The attributes describe the box to the gateway. Set them before `started` returns.
    """

    engine: str
    """The `name` of the engine that started the box."""
    isolation: str
    """A phrase for the user's status, such as "namespaces and seccomp, sharing the host's Linux kernel"."""
    handle: str = ""
    """The name by which the engine's `Images` know this box."""
    enforced: frozenset[str] = frozenset()
    """The names of the `Limits` fields that the kernel enforces. The others are best effort."""
    process_rlimit: bool = False
    """True if the guest agent should limit processes by RLIMIT_NPROC. Only safe if that counts this box alone."""
    dies_of_processes: bool = False
    """True if too many processes can end the whole box without any explanation."""
    has_interface: bool = False
    """True if the guest sees an interface besides loopback. The engine must have proved that it leads nowhere."""
    has_host_inodes: bool = True
    """True if the guest sees the host's device and inode numbers. The gateway checks the mounts by them."""
    has_pinned_mounts: bool = False
    """True if the mounts were made from their descriptors, and so need no such check."""
    has_new_volumes: bool = False
    """True if the volumes had to be created. Only an engine that can lose volumes needs to set this."""
    last_usage: Usage | None = None
    """The final reading. `stop` sets it before it ends anything, if a reading is quick to take."""
    ended_because: str | None = None
    """Why the box ended, to follow "The sandbox stopped because". If known, set it before `read` returns b""."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader = reader
        self.writer = writer
        self.stderr = TailBuffer()
        """The end of the command's stderr, which explains a failed start. The engine should add to it."""

    async def read(self) -> bytes:
        """Return the next bytes of the command's stdout, or b"" once the command has ended. This never raises."""
        try:
            return await self.reader.read(256 * 1024)
        except OSError:
            return b""

    async def started(self) -> None:  # noqa: B027
        """Finish setting up, now that the guest agent has answered. If this raises, the gateway stops the box."""

    def overmount(self, overmounts: Sequence[Overmount]) -> bool:
        """Add these mounts to the running box. Return False if that fails or is not supported."""
        return False

    def prepare_hot_mount(self) -> bool:
        """Get ready for one call of `hot_mount`. Return False if it cannot work here."""
        return False

    def hot_mount(self, layout: Sequence[Mount | Mask]) -> bool:
        """Add these mounts and masks in order, as if the box had started with them.

        Each call needs a `prepare_hot_mount` before it. After a result of False the box is in an unknown state, and
        must be stopped.
        """
        return False

    def is_outdated(self) -> bool:
        """Return True if the image's name now refers to a newer image. The pool then discards the warm box."""
        return False

    def open_low_ports(self) -> bool:
        """Let the guest listen on ports below 1024, as its DNS server must. Return True if it now can."""
        return True

    def deleted_bytes(self, devices: Sequence[int]) -> int:
        """Return the space on these devices that the box's deleted but open files take, as far as it can be seen."""
        return 0

    def written_bytes(self) -> int | None:
        """Return an upper bound of the bytes that the box has written to files, or None if unknown."""
        return None

    def usage(self) -> Usage | None:
        """Measure the box. Return None if it has ended or cannot be measured."""
        return None

    def counters(self) -> Counters:
        """Return how often the box has hit its limits. This may be called on the event loop, so it must be quick."""
        return Counters()

    def explain_failure(self) -> SandboxError | None:
        """Return why the command never answered, if the cause lies with the engine.

        The gateway calls this on the event loop, after `stop`. With None, it shows the user `stderr`.
        """
        return None

    async def memory_kills(self) -> int:
        """Return how many processes the memory limit has killed so far. This must still work after `stop`."""
        return self.counters().memory_kills or 0

    @abstractmethod
    async def stop(self) -> None:
        """End every process and free all that the box holds, whatever the guest does.

        The gateway calls this once, even if the command has already ended. Close `writer` too. Volumes stay. Slow
        cleanup, such as deleting a stopped container, may go on until `Engine.finish`.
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
    """A way to start boxes. The gateway has one instance of each engine, which serves all its sandboxes at once.

    The gateway calls `warm_up`, `finish`, both sweeps and both volume methods on every engine, including those that it
    has never used. They must return quickly when there is nothing to do.
    """

    name: ClassVar[str]
    """The value of `engine` in sandbox.toml that selects this engine."""
    runs_images: ClassVar[bool] = False
    """True if `BoxSpec.image` and `BoxSpec.runtime` may be set."""
    is_automatic: ClassVar[bool] = False
    """True if engine = "auto" may choose this engine. If False, a profile or a region must name it."""
    supports_overlays: ClassVar[bool] = False
    """True if `Mount.below` may be set. `start` may still refuse, if the disk or the kernel has no overlays."""
    supports_hot_mount: ClassVar[bool] = False
    """True if a box may be able to take mounts after its start. `Box.prepare_hot_mount` says for certain."""
    env_names: ClassVar[tuple[str, ...]] = ()
    """The environment variables that say where the engine is. The caller's values arrive in `BoxContext.env`."""

    def is_present(self, env: Mapping[str, str]) -> bool:
        """Return True if the engine seems to be installed. This must start nothing and connect to nothing."""
        return True

    def runs_host(self, region: Region, env: Mapping[str, str]) -> bool:
        """Return False if the `host` image is sure to be refused here, although a named image would work."""
        return True

    def warm_up(self) -> None:  # noqa: B027
        """Do in advance, as the gateway starts, the work that would slow the first box. Errors are ignored."""

    def capabilities(self, region: Region, env: Mapping[str, str], folder: Path) -> Capabilities:
        """Return what the engine can do in this region. Planning calls this before it starts a named image.

        `env` and `folder` are as in `BoxContext`. Raise EngineUnavailable if the engine cannot be reached.
        """
        return Capabilities()

    def discard_volumes(self, context: BoxContext, names: Collection[str]) -> None:  # noqa: B027
        """Remove these volumes of the sandbox. No running box uses them."""

    def finish(self) -> None:  # noqa: B027
        """Wait for the cleanup that `Box.stop` left running. The gateway calls this just before it exits."""

    def release_volumes(self, context: BoxContext, spared: Collection[str]) -> list[str]:
        """Remove the volumes of a sandbox that has ended, except those named in `spared`.

        Spared volumes hold work that did not reach the user. Return a phrase for each that says where to find it, and
        leave them out of later sweeps.
        """
        return []

    @abstractmethod
    async def start(self, spec: BoxSpec, context: BoxContext, progress: Progress) -> Box:
        """Run `spec.command` in a new box, and return without waiting for its output.

        Raise EngineUnavailable if this engine cannot run the spec here, or another SandboxError if no engine could.
        Never start a box that is less confined than the spec. On an error or a cancellation, leave nothing behind. The
        box must end by itself if the gateway dies.
        """

    def sweep_boxes(self, gateway: str, folder: Path) -> None:  # noqa: B027
        """Remove the boxes of a gateway that has restarted under the same id, and keep its volumes."""

    def sweep(self, gateway: str, folder: Path) -> None:  # noqa: B027
        """Remove all that a dead gateway left: boxes, volumes and notes. `folder` is that gateway's runtime folder.

        Two gateways may sweep the same one at once. Raise EngineUnavailable to have the sweep repeated later.
        """


def writable_mount_parents(spec: BoxSpec) -> list[str]:
    """Return the writable folders that exist in the box only because a mount lies inside them.

    They must be made read-only, or files written there would vanish with the box. They are the ones below /tmp: all
    others lie in the box's root, which is read-only already.
    """
    tops = outermost([*(mount.target for mount in spec.mounts), *(volume.target for volume in spec.volumes)])
    return sorted({folder for top in tops for folder in between("/tmp", top)})


class EngineRepairable(EngineUnavailable):
    """An engine that is unavailable until some commands are run. `doctor --fix` offers to run them."""

    def __init__(self, message: str, hint: str, commands: Sequence[list[str]]) -> None:
        super().__init__(message, f"{hint} `jupyter sandbox doctor --fix` offers to do that." if commands else hint)
        self.commands = list(commands)
        """The commands, for root to run in this order."""
