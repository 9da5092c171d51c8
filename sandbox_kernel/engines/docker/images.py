"""Images on a daemon that speaks Docker's API.

The daemon's builder gets only the instructions that run no code. It would run a RUN on its default runtime, with no
limit on processes, and with no way to add certificates that stay out of the image. So each RUN is a container that we
create.
"""

import asyncio
import bz2
import contextlib
import gzip
import io
import itertools
import json
import lzma
import secrets
import tarfile
import threading
import zlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, TypeVar

from ...aio import to_thread_cancellable, to_thread_uncancellable
from ...errors import SandboxError
from ...text import printable
from ...wire.records import RUN_FOLDER
from ..base import GATEWAY_LABEL, Box, BoxContext, Progress, is_gvisor
from ..images import BuildStep, Image, ImageDrafts, Images, OnOutput, TarMembers, limit_writes, text_member
from . import config as docker_config
from .config import DRAFT_LABEL
from .daemon import NOTE_PREFIX, Daemon, error_text, read_frame, unambiguous_name, wait_for_removals

T = TypeVar("T")

_TIMEOUT = 3600
"""Long, because the daemon is silent while it copies a layer."""
_CONTAINERFILE = ".sandbox-containerfile"
_CHUNK_SIZE = 1 << 20
_TAR_END = bytes(2 * tarfile.BLOCKSIZE)


class DockerImages(Images):
    """The images of one daemon."""

    def __init__(self, engine: str, daemon: Daemon, box_context: BoxContext) -> None:
        self.engine = engine
        self.place = daemon.address.url
        self.default_runtime = daemon.info.default_runtime
        self.daemon = daemon
        self.box_context = box_context

    @contextlib.contextmanager
    def api(self, action: str) -> Iterator[Any]:
        """Yield a client, and turn its errors into a failed build."""
        try:
            with self.daemon.client(timeout=_TIMEOUT) as api:
                yield api
        except self.daemon.failures as error:
            hint = "Check the free space of Docker's disk. `jupyter sandbox doctor` checks the engine."
            raise SandboxError("build_failed", f"Docker could not {action}: {error_text(error)}", hint) from error

    def find(self, name: str) -> Image | None:
        with self.api("look up the image") as api:
            try:
                found = api.inspect_image(unambiguous_name(name))
            except self.daemon.errors.APIError as error:
                if error.status_code in (400, 404) or "invalid reference" in str(error):
                    return None
                raise
        return Image(found["Id"], tuple(found["RepoTags"] or ()), found["Size"], found["Config"] or {})

    def with_label(self, key: str, value: str) -> list[Image]:
        with self.api("list images") as api:
            listed = api.images(filters={"label": f"{key}={value}"})
        found = (self.find(id) for id in dict.fromkeys(image["Id"] for image in listed))
        return [image for image in found if image and image.names and image.labels.get(key) == value]

    def is_in_use(self, image: Image) -> bool:
        wait_for_removals()
        with self.api("list containers") as api:
            return any(
                _without_sha_prefix(container["ImageID"]) == _without_sha_prefix(image.id)
                for container in api.containers(all=True)
            )

    def tag(self, image: Image, name: str) -> None:
        with self.api("name the image") as api:
            api.tag(image.id, *_split_tag(name))

    def remove(self, name: str) -> bool:
        wait_for_removals()
        with self.api("remove the image") as api:
            try:
                api.remove_image(name)
            except self.daemon.errors.APIError as error:
                if error.status_code not in (404, 409):
                    raise
                return bool(error.status_code == 404)
        return True

    def shares_network(self, runtime: str | None) -> bool:
        return not is_gvisor(runtime or self.default_runtime)

    def image_of(self, box: Box) -> Image:
        with self.api("look up the sandbox's image") as api:
            found = self.find(api.inspect_container(box.handle)["Image"])
        if found is None:
            raise SandboxError("image_missing", "The sandbox's image has been removed.", "Reset the sandbox.")
        return found

    def scan(self, image: Image, scanner: Callable[[Iterable[bytes]], bool]) -> bool:
        with self.api("read the image") as api:
            return scanner(read_contents(api.get_image(image.id)))

    def written_bytes(self, builder: Box) -> int:
        return self.size_of(builder.handle)

    def size_of(self, name: str) -> int:
        """Return the bytes that a container has written to its root folder."""
        with self.api("measure the build") as api:
            containers = api.containers(all=True, size=True, filters={"name": name})
        return sum(container.get("SizeRw") or 0 for container in containers)

    def save_builder(self, builder: Box, base: Image, name: str, labels: Mapping[str, str]) -> Image:
        return self.commit(builder.handle, base.config, labels, name)

    def commit(self, container: str, config: Mapping[str, Any], labels: Mapping[str, str], name: str = "") -> Image:
        """Save a container as an image.

        The daemon copies from the container whatever is left out, so our labels are emptied rather than removed.
        """
        labels = {GATEWAY_LABEL: "", DRAFT_LABEL: "", **labels}
        config = {**config, "Labels": {**(config.get("Labels") or {}), **labels}}
        config["Entrypoint"] = config.get("Entrypoint") or []
        # Podman takes no configuration, only changes.
        changes = docker_config.as_changes(config, labels) if self.daemon.info.podman else None
        with self.api("save the image") as api:
            id = api.commit(container, *(_split_tag(name) if name else ()), changes=changes, conf=config)["Id"]
        return self.require(id)

    def require(self, id: str) -> Image:
        """Return an image that was just made or pulled."""
        if image := self.find(id):
            return image
        raise SandboxError("build_failed", "The image was removed while it was being made.", "Try again.")

    async def fetch(self, name: str, progress: Progress) -> Image:
        await self.daemon.ensure_image(name, progress)
        return await to_thread_uncancellable(self.require, name)

    @contextlib.asynccontextmanager
    async def drafts(self) -> AsyncIterator[ImageDrafts]:
        draft_label = f"{self.box_context.gateway}-{secrets.token_hex(4)}"
        note = self.box_context.folder / f"{NOTE_PREFIX}{draft_label}"
        note.write_text(json.dumps(self.daemon.address))

        def clean_up() -> None:
            with contextlib.suppress(SandboxError):  # the note then stays, for a sweep
                self.daemon.remove_drafts(draft_label)
                note.unlink()

        try:
            yield _DockerDrafts(self, draft_label)
        finally:
            await to_thread_uncancellable(clean_up)


class _DockerDrafts(ImageDrafts):
    def __init__(self, images: DockerImages, draft_label: str) -> None:
        self._images = images
        self._daemon = images.daemon
        self._draft_label = draft_label
        self._numbers = itertools.count(1)

    async def apply_instructions(
        self, base: Image | None, lines: Sequence[str], arguments: Mapping[str, str], context: TarMembers | None
    ) -> Image:
        head = [f"FROM {_without_sha_prefix(base.id) if base else 'scratch'}"]
        if not base or base.labels.get(DRAFT_LABEL) != self._draft_label:
            head.append(f"LABEL {DRAFT_LABEL}={self._draft_label}")
        containerfile = "\n".join([*head, *(f"ARG {name}" for name in arguments), *lines, ""])

        def members() -> Iterator[bytes]:
            if context:
                yield from context()
            # The daemon removes these two from the build context if .dockerignore lists them.
            yield text_member(_CONTAINERFILE, containerfile)
            yield text_member(".dockerignore", f"{_CONTAINERFILE}\n.dockerignore\n")

        def work(canceller: _Canceller) -> Image:
            import docker

            options = {"dockerfile": _CONTAINERFILE, "buildargs": json.dumps(arguments), "networkmode": "none"}
            options |= dict.fromkeys(("nocache", "rm", "forcerm"), "1")
            id = ""
            with self._images.api("build the image") as api:
                url = f"{api.base_url}/v{api.api_version}/build"
                headers = {"Content-Type": "application/x-tar"}
                body = canceller.archive(members)
                with api.post(url, body, params=options, headers=headers, stream=True, timeout=_TIMEOUT) as reply:
                    if not reply.ok:
                        raise _build_error(reply.json().get("message", reply.reason))
                    events = docker.types.CancellableStream(reply.iter_lines(), reply)
                    canceller.close_on_cancel(events.close)
                    for event in map(json.loads, filter(None, events)):
                        if "error" in event:
                            raise _build_error(event["error"])
                        id = (event.get("aux") or {}).get("ID") or id
                        if event.get("stream", "").startswith("Successfully built "):
                            id = id or event["stream"].split()[-1]
            if not id:
                raise _build_error("the build ended without an image")
            return self._images.require(id)

        return await _run_cancellable(work)

    async def run(self, base: Image, step: BuildStep, on_output: OnOutput) -> Image | int:
        images = self._images
        daemon = self._daemon
        config = docker_config.step_container(base.id, step, images.box_context, daemon.info)
        async with self._container(config, step.files, RUN_FOLDER) as name:
            reader, writer = await daemon.attach(name)
            try:
                await to_thread_uncancellable(self._start, name)
                await limit_writes(step.max_bytes, lambda: images.size_of(name), _forward_output(reader, on_output))
            finally:
                writer.transport.abort()
            if status := await asyncio.to_thread(self._wait, name):
                return status
            return await to_thread_uncancellable(images.commit, name, base.config, {DRAFT_LABEL: self._draft_label})

    async def save(
        self, base: Image, name: str, labels: Mapping[str, str], config: Mapping[str, Any], files: TarMembers | None
    ) -> Image:
        unstarted = docker_config.unstarted_container(base.id, (), self._images.box_context)
        config = {**base.config, **config}
        async with self._container(unstarted, files, "/") as container:
            return await to_thread_uncancellable(self._images.commit, container, config, labels, name)

    @contextlib.asynccontextmanager
    async def _container(self, config: dict[str, Any], files: TarMembers | None, folder: str) -> AsyncIterator[str]:
        """Create a container with `files` in `folder`, yield its name, and remove it.

        Podman puts the files into a volume only if `folder` is that volume's mount point.
        """
        name = f"sandbox-kernel-{self._draft_label}-step-{next(self._numbers)}"

        def work(canceller: _Canceller) -> None:
            with self._images.api("prepare a step") as api:
                api.create_container_from_config(config, name)
                if files:
                    api.put_archive(name, folder, canceller.archive(files))

        try:
            await _run_cancellable(work)
            yield name
        finally:
            await to_thread_uncancellable(self._daemon.remove, name)

    def _start(self, name: str) -> None:
        with self._daemon.client() as api:
            try:
                api.start(name)
            except self._daemon.failures as error:
                hint = "RUN needs /bin/sh in the image, and the user that USER names."
                raise SandboxError("build_failed", f"The step did not start: {error_text(error)}", hint) from error

    def _wait(self, name: str) -> int:
        with self._images.api("wait for a step") as api:
            return int(api.wait(name)["StatusCode"])


class _Canceller:
    """Lets the event loop abort a thread's call to the daemon."""

    def __init__(self) -> None:
        self._is_cancelled = threading.Event()
        self._close: Callable[[], object] = lambda: None

    def cancel(self) -> None:
        self._is_cancelled.set()
        with contextlib.suppress(OSError, AttributeError, ValueError):  # it has just closed
            self._close()

    def close_on_cancel(self, close: Callable[[], object]) -> None:
        self._close = close
        if self._is_cancelled.is_set():
            self.cancel()

    def archive(self, members: TarMembers) -> Iterator[bytes]:
        """Yield a whole tar file, and abort the upload on cancellation."""
        for chunk in members():
            if self._is_cancelled.is_set():
                raise ConnectionAbortedError
            yield chunk
        yield _TAR_END


async def _run_cancellable(function: Callable[[_Canceller], T]) -> T:
    canceller = _Canceller()
    return await to_thread_cancellable(canceller.cancel, function, canceller)


async def _forward_output(reader: asyncio.StreamReader, on_output: OnOutput) -> None:
    while frame := await read_frame(reader):
        await on_output(frame[1])
        await asyncio.sleep(0)


def _build_error(cause: str) -> SandboxError:
    return SandboxError("build_failed", f"Docker says: {printable(cause.strip(), 600)}", "Correct the Containerfile.")


def _split_tag(name: str) -> tuple[str, str]:
    repository, colon, tag = name.rpartition(":")
    return (repository, tag) if colon and "/" not in tag else (name, "latest")


def _without_sha_prefix(id: str) -> str:
    return id.removeprefix("sha256:")


def read_contents(archive: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the content of the archive's files, with each layer decompressed. Raise OSError if one is damaged.

    Docker's classic store saves plain layers. The containerd store saves them as it keeps them, which is compressed.
    """
    import zstandard  # on first use, since few gateways need it

    try:
        with tarfile.open(fileobj=_ChunkReader(archive), mode="r|", bufsize=_CHUNK_SIZE) as members:
            for member in members:
                if member.isfile() and isinstance(file := members.extractfile(member), io.BufferedReader):
                    content = _decompressed(file)
                    while chunk := content.read(_CHUNK_SIZE):
                        yield chunk
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise OSError(f"its archive is damaged ({error})") from error


def _decompressed(file: io.BufferedReader) -> IO[bytes] | io.BufferedIOBase:
    import zstandard

    start = file.peek()
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if start.startswith(b"\x28\xb5\x2f\xfd") or start[1:4] == b"\x2a\x4d\x18":  # the second is a skippable frame
        return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    if start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
        return bz2.BZ2File(file)
    return file


class _ChunkReader(io.RawIOBase):
    """A file that reads from an iterator of bytes."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size
