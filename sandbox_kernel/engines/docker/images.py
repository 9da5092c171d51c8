"""Images on a daemon that speaks Docker's API.

The daemon's builder gets only the instructions that run nothing. It would give a RUN its default runtime, no limit on
processes, and no way to have certificates that stay out of the image. So each RUN is a container of ours.
"""

import asyncio
import contextlib
import itertools
import json
import secrets
import tarfile
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from ...aio import to_thread_cancellable, to_thread_uncancellable
from ...errors import SandboxError
from ...text import printable
from ...wire.records import RUN_FOLDER
from ..base import Box, BoxContext, Progress
from ..containers import GATEWAY_LABEL, is_gvisor
from ..images import BuildStep, Image, ImageDrafts, Images, OnOutput, TarMembers, limit_writes, text_member
from . import config as docker_config
from . import daemon as removals
from .config import DRAFT_LABEL
from .daemon import NOTE, Daemon, as_name, cause_of, frame

T = TypeVar("T")

_PATIENCE = 3600
"""The daemon says nothing while it copies a layer."""
_RECIPE = ".sandbox-containerfile"
_END = bytes(2 * tarfile.BLOCKSIZE)


class DockerImages(Images):
    def __init__(self, engine: str, daemon: Daemon, site: BoxContext) -> None:
        self.engine, self.place, self.default_runtime = engine, daemon.address.url, daemon.traits.default_runtime
        self.daemon, self.site = daemon, site

    @contextlib.contextmanager
    def calling(self, action: str) -> Iterator[Any]:
        try:
            with self.daemon.client(timeout=_PATIENCE) as api:
                yield api
        except (self.daemon.errors.DockerException, OSError) as error:
            hint = "Check the free space of Docker's disk. `jupyter sandbox doctor` checks the engine."
            raise SandboxError("build_failed", f"Docker could not {action}: {cause_of(error)}", hint) from error

    def find(self, name: str) -> Image | None:
        with self.calling("look up the image") as api:
            try:
                found = api.inspect_image(as_name(name))
            except self.daemon.errors.APIError as error:
                if error.status_code in (400, 404) or "invalid reference" in str(error):
                    return None
                raise
        return Image(found["Id"], tuple(found["RepoTags"] or ()), found["Size"], found["Config"] or {})

    def with_label(self, key: str, value: str) -> list[Image]:
        with self.calling("list images") as api:
            listed = api.images(filters={"label": f"{key}={value}"})
        found = (self.find(id) for id in dict.fromkeys(image["Id"] for image in listed))
        return [image for image in found if image and image.names and image.labels.get(key) == value]

    def is_in_use(self, image: Image) -> bool:
        removals.wait_for_removals()
        with self.calling("list containers") as api:
            return any(_bare(each["ImageID"]) == _bare(image.id) for each in api.containers(all=True))

    def tag(self, image: Image, name: str) -> None:
        with self.calling("name the image") as api:
            api.tag(image.id, *_parts(name))

    def remove(self, name: str) -> bool:
        removals.wait_for_removals()
        with self.calling("remove the image") as api:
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
        with self.calling("look up the sandbox's image") as api:
            found = self.find(api.inspect_container(box.handle)["Image"])
        if found is None:
            raise SandboxError("image_missing", "The sandbox's image has been removed.", "Reset the sandbox.")
        return found

    def scan(self, image: Image, looks: Callable[[Iterable[bytes]], bool]) -> bool:
        from .image_archive import read_contents  # not before it is needed

        with self.calling("read the image") as api:
            return looks(read_contents(api.get_image(image.id)))

    def written_bytes(self, builder: Box) -> int:
        return self.size_of(builder.handle)

    def size_of(self, container: str) -> int:
        with self.calling("measure the build") as api:
            return sum(
                each.get("SizeRw") or 0 for each in api.containers(all=True, size=True, filters={"name": container})
            )

    def save_builder(self, builder: Box, base: Image, name: str, labels: Mapping[str, str]) -> Image:
        return self.commit(builder.handle, base.config, labels, name)

    def commit(self, container: str, config: Mapping[str, Any], labels: Mapping[str, str], name: str = "") -> Image:
        """The daemon fills in from the container whatever is left out, so a label can only be emptied."""
        labels = {GATEWAY_LABEL: "", DRAFT_LABEL: "", **labels}
        config = {**config, "Labels": {**(config.get("Labels") or {}), **labels}}
        config["Entrypoint"] = config.get("Entrypoint") or []
        # Podman takes no configuration, only changes.
        changes = docker_config.as_changes(config, labels) if self.daemon.traits.podman else None
        with self.calling("save the image") as api:
            id = api.commit(container, *(_parts(name) if name else ()), changes=changes, conf=config)["Id"]
        return self.made(id)

    def made(self, id: str) -> Image:
        if image := self.find(id):
            return image
        raise SandboxError("build_failed", "The image was removed while it was being made.", "Try again.")

    async def fetch(self, name: str, progress: Progress) -> Image:
        await self.daemon.provide(name, progress)
        return await to_thread_uncancellable(self.made, name)

    @contextlib.asynccontextmanager
    async def drafts(self) -> AsyncIterator[ImageDrafts]:
        mark = f"{self.site.gateway}-{secrets.token_hex(4)}"
        note = self.site.folder / f"{NOTE}{mark}"
        note.write_text(json.dumps(self.daemon.address))

        def tidy() -> None:
            with contextlib.suppress(SandboxError):  # the note then stays, for a sweep
                self.daemon.remove_drafts(mark)
                note.unlink()

        try:
            yield _Drafts(self, mark)
        finally:
            await to_thread_uncancellable(tidy)


class _Drafts(ImageDrafts):
    def __init__(self, images: DockerImages, mark: str) -> None:
        self._images, self._daemon, self._mark = images, images.daemon, mark
        self._numbers = itertools.count(1)

    async def apply_instructions(
        self, base: Image | None, lines: Sequence[str], arguments: Mapping[str, str], context: TarMembers | None
    ) -> Image:
        head = [f"FROM {_bare(base.id) if base else 'scratch'}"]
        head += [] if base and base.labels.get(DRAFT_LABEL) == self._mark else [f"LABEL {DRAFT_LABEL}={self._mark}"]
        recipe = "\n".join([*head, *(f"ARG {name}" for name in arguments), *lines, ""])

        def members() -> Iterator[bytes]:
            yield from context() if context else ()
            # The daemon takes these two out of the context if they are ignored.
            yield text_member(_RECIPE, recipe) + text_member(".dockerignore", f"{_RECIPE}\n.dockerignore\n")

        def work(stop: _Stop) -> Image:
            import docker

            options = {"dockerfile": _RECIPE, "buildargs": json.dumps(arguments), "networkmode": "none"}
            options |= dict.fromkeys(("nocache", "rm", "forcerm"), "1")
            id = ""
            with self._images.calling("build the image") as api:
                url, kind = f"{api.base_url}/v{api.api_version}/build", {"Content-Type": "application/x-tar"}
                body = stop.archive(members)
                with api.post(url, body, params=options, headers=kind, stream=True, timeout=_PATIENCE) as reply:
                    if not reply.ok:
                        raise _refused(reply.json().get("message", reply.reason))
                    events = docker.types.CancellableStream(reply.iter_lines(), reply)
                    stop.also(events.close)
                    for event in map(json.loads, filter(None, events)):
                        if "error" in event:
                            raise _refused(event["error"])
                        id = (event.get("aux") or {}).get("ID") or id
                        if event.get("stream", "").startswith("Successfully built "):
                            id = id or event["stream"].split()[-1]
            if not id:
                raise _refused("it broke the build off")
            return self._images.made(id)

        return await _stoppable(work)

    async def run(self, base: Image, step: BuildStep, on_output: OnOutput) -> Image | int:
        images, daemon = self._images, self._daemon
        config = docker_config.step_container(base.id, step, images.site, daemon.traits)
        async with self._container(config, step.files, RUN_FOLDER) as name:
            reader, writer = await daemon.attach(name)
            try:
                await to_thread_uncancellable(self._start, name)
                await limit_writes(step.max_bytes, lambda: images.size_of(name), _pass_on(reader, on_output))
            finally:
                writer.transport.abort()
            if status := await asyncio.to_thread(self._wait, name):
                return status
            return await to_thread_uncancellable(images.commit, name, base.config, {DRAFT_LABEL: self._mark})

    async def save(
        self, base: Image, name: str, labels: Mapping[str, str], config: Mapping[str, Any], files: TarMembers | None
    ) -> Image:
        async with self._container(
            docker_config.unstarted_container(base.id, (), self._images.site), files, "/"
        ) as container:
            return await to_thread_uncancellable(
                self._images.commit, container, {**base.config, **config}, labels, name
            )

    @contextlib.asynccontextmanager
    async def _container(self, config: dict[str, Any], files: TarMembers | None, folder: str) -> AsyncIterator[str]:
        """Podman puts the files in a volume only if `folder` is that volume's."""
        name = f"sandbox-kernel-{self._mark}-step-{next(self._numbers)}"

        def work(stop: _Stop) -> None:
            with self._images.calling("prepare a step") as api:
                api.create_container_from_config(config, name)
                if files:
                    api.put_archive(name, folder, stop.archive(files))

        try:
            await _stoppable(work)
            yield name
        finally:
            await to_thread_uncancellable(self._daemon.remove, name)

    def _start(self, name: str) -> None:
        with self._daemon.client() as api:
            try:
                api.start(name)
            except (self._daemon.errors.DockerException, OSError) as error:
                hint = "RUN needs /bin/sh in the image, and the user that USER names."
                raise SandboxError("build_failed", f"The step did not start: {cause_of(error)}", hint) from error

    def _wait(self, name: str) -> int:
        with self._images.calling("wait for a step") as api:
            return int(api.wait(name)["StatusCode"])


class _Stop:
    """Ends a thread's call to the daemon."""

    def __init__(self) -> None:
        self._is_set = threading.Event()
        self._close: Callable[[], object] = lambda: None

    def set(self) -> None:
        self._is_set.set()
        with contextlib.suppress(OSError, AttributeError, ValueError):  # it has just closed
            self._close()

    def also(self, close: Callable[[], object]) -> None:
        self._close = close
        if self._is_set.is_set():
            self.set()

    def archive(self, members: TarMembers) -> Iterator[bytes]:
        for piece in members():
            if self._is_set.is_set():
                raise ConnectionAbortedError
            yield piece
        yield _END


async def _stoppable(function: Callable[[_Stop], T]) -> T:
    stop = _Stop()
    return await to_thread_cancellable(stop.set, function, stop)


async def _pass_on(reader: asyncio.StreamReader, on_output: OnOutput) -> None:
    while found := await frame(reader):
        await on_output(found[1])
        await asyncio.sleep(0)


def _refused(why: str) -> SandboxError:
    return SandboxError("build_failed", f"Docker says: {printable(why.strip(), 600)}", "Correct the Containerfile.")


def _parts(name: str) -> tuple[str, str]:
    repository, colon, tag = name.rpartition(":")
    return (repository, tag) if colon and "/" not in tag else (name, "latest")


def _bare(id: str) -> str:
    return id.removeprefix("sha256:")
