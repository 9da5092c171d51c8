"""Building an image from a Containerfile and its folder.

A guest may have written those files on the host, so no symlink is followed.
"""

import contextlib
import logging
import os
import re
import tarfile
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from ...aio import to_thread_uncancellable
from ...api.images import FAILED_STEP_HINT
from ...engines import BuildStep, Image, ImageDrafts, Images, OnOutput, Progress
from ...errors import SandboxError
from ...hostfs.safe_dir import SafeDir
from ...policy import values
from ...policy.regions import HOST_IMAGE
from ...text import format_size, printable, quoted
from ..network.network import Network
from ..sandbox.sandbox import Sandbox
from . import build_network, containerfile, tar_stream
from .containerfile import Instruction, Recipe, Stage

log = logging.getLogger(__name__)

_RECIPE_NAMES = ("Containerfile", "Dockerfile")
_IGNORE_FILES = (".containerignore", ".dockerignore")
_MAX_SHOWN = 200


def read_recipe(folder: str, file: str | None, target: str | None) -> Recipe:
    """Read and parse `file`, or else the folder's Containerfile or Dockerfile. This blocks."""
    defaults = [os.path.join(folder, name) for name in _RECIPE_NAMES]
    path = file or next(filter(os.path.lexists, defaults), defaults[0])
    try:
        return containerfile.parse(_read_text(path), target)
    except ValueError as error:
        sentence = str(error) if str(error).endswith((".", "?")) else f"{error}."
        message = printable(f"{path} cannot be built: {sentence}")
        raise SandboxError("bad_containerfile", message, "Correct it and try again.") from None


class BuildContext:
    """The files of a folder that COPY and ADD may use. Its methods block."""

    def __init__(self, folder: str, max_bytes: int) -> None:
        self._folder = folder
        patterns = _ignore_patterns(folder)
        is_ignored = tar_stream.matcher(patterns)
        # An exception may include a file inside an ignored folder, so such folders must then be listed too.
        has_exceptions = any(pattern.startswith("!") for pattern in patterns)
        with _translate_errors(folder), SafeDir(folder) as directory:
            try:
                listed, unreadable = directory.listing(lambda path: not has_exceptions and is_ignored(path))
            except SandboxError as error:
                raise SandboxError(error.reason, error.message, "List large folders in .dockerignore.") from None
        for prefix in unreadable:
            if not is_ignored(prefix.rstrip("/")):
                message = printable(f"{folder}/{prefix} cannot be read.")
                raise SandboxError("permission_denied", message, "Make it readable, or list it in .dockerignore.")
        self._files = {
            path: status for path, status in sorted(listed.items()) if path != ".dockerignore" and not is_ignored(path)
        }
        size = sum(status.size for status in self._files.values() if status.is_file)
        if size > max_bytes:
            message = printable(f"{folder} holds {format_size(size)}, and `disk` is {format_size(max_bytes)}.")
            raise SandboxError("too_large", message, "List what the build does not need in .dockerignore.")

    def members(self) -> Iterator[bytes]:
        """Yield the files as the members of a tar archive."""
        return tar_stream.in_chunks(self._pieces())

    def _pieces(self) -> Iterator[bytes]:
        with _translate_errors(self._folder), SafeDir(self._folder) as directory:
            for path, status in self._files.items():
                with _translate_errors(f"{self._folder}/{path}"):
                    if status.is_folder:
                        yield tar_stream.header(path, tarfile.DIRTYPE, status.mode, status.modified)
                    elif status.is_symlink:
                        target = directory.read_symlink(path)
                        yield tar_stream.header(path, tarfile.SYMTYPE, 0o777, status.modified, link=target)
                    elif status.is_file:
                        with directory.open(path) as file:
                            size = os.fstat(file.fileno()).st_size
                            yield tar_stream.header(path, tarfile.REGTYPE, status.mode, status.modified, size=size)
                            yield from tar_stream.content(file, size)


def _ignore_patterns(folder: str) -> list[str]:
    for name in _IGNORE_FILES:
        path = os.path.join(folder, name)
        if os.path.lexists(path):
            lines = (line.strip() for line in _read_text(path).splitlines())
            return [line for line in lines if line and not line.startswith("#")]
    return []


def _read_text(path: str) -> str:
    with (
        _translate_errors(path),
        SafeDir(os.path.dirname(path)) as directory,
        directory.open(os.path.basename(path)) as file,
    ):
        data = file.read(containerfile.MAX_BYTES + 1)
    if len(data) > containerfile.MAX_BYTES:
        message = printable(f"{path} is larger than {format_size(containerfile.MAX_BYTES)}.")
        raise SandboxError("too_large", message, "Move its long commands into scripts, or shorten it.")
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise SandboxError("bad_containerfile", printable(f"{path} is not UTF-8 text."), "Save it as UTF-8.") from None


@contextlib.contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = "no_such_file" if isinstance(error, FileNotFoundError | NotADirectoryError) else "bad_request"
        why = "It is a symlink" if os.path.islink(path) else error.strerror
        hint = "Name the folder that has the Containerfile, or the file itself with `--file`."
        raise SandboxError(reason, printable(f"{path} cannot be read: {why}."), hint) from None


@dataclass
class Build:
    """One build. RUN steps use a sandbox's network and limits, and the engine applies the other instructions."""

    images: Images
    drafts: ImageDrafts
    context: BuildContext | None
    build_args: Mapping[str, str]
    """The caller's values for ARG."""
    network_sandbox: Callable[[Image], Awaitable[Sandbox]]
    """Returns the sandbox whose network the steps use, given the current step's image."""
    bytes_left: int
    on_output: OnOutput
    progress: Progress
    base: str = ""
    """The image that the last stage started from."""
    _global_args: dict[str, str] = field(default_factory=dict)
    _stages: dict[str, tuple[Image | None, str]] = field(default_factory=dict)
    _current: Instruction | None = None
    _batch: list[Instruction] = field(default_factory=list)
    """Instructions that wait for the engine, which is faster with several at once."""

    async def run(self, recipe: Recipe) -> Image:
        """Build every stage, and return the last stage's image, which has no name yet."""
        try:
            for instruction in recipe.arguments:
                self._current = instruction
                self._declare(instruction, self._global_args, {})
            for number, stage in enumerate(recipe.stages):
                image = await self._build_stage(stage)
                self._stages[str(number)] = image, self.base
                if stage.name:
                    self._stages[stage.name] = image, self.base
        except ValueError as error:
            assert self._current
            message = printable(f"In line {self._current.line}, {error}.")
            raise SandboxError("bad_containerfile", message, "Correct it, or give `--build-arg`.") from None
        if image is None:
            raise SandboxError("bad_containerfile", "The image would be empty.", "Add an instruction after FROM.")
        return image

    async def _build_stage(self, stage: Stage) -> Image | None:
        await self._announce(stage.start)
        image, self.base = await self._source(containerfile.expand(stage.base, self._global_args))
        if image and image.config.get("OnBuild"):
            raise ValueError(f"{self.base} has ONBUILD instructions, which are not supported")
        arguments: dict[str, str] = {}
        for step in stage.steps:
            if step.word in ("RUN", "ARG"):
                image = await self._apply_batch(image, arguments)
            await self._announce(step)
            if step.word == "ARG":
                self._declare(step, arguments, image.env if image else {})
            elif step.word == "RUN":
                image = await self._run_step(image, step, arguments)
            else:
                self._batch.append(await self._resolve_source(step, arguments))
        return await self._apply_batch(image, arguments)

    async def _announce(self, step: Instruction) -> None:
        log.debug("Building line %d (%s)", step.line, step.word)
        self._current = step
        await self.on_output(printable(f"[{step.line}] {step}", _MAX_SHOWN).encode() + b"\n")

    def _declare(self, step: Instruction, arguments: dict[str, str], env: Mapping[str, str]) -> None:
        for name, default in containerfile.declared(step):
            value = (
                self._global_args.get(name) if default is None else containerfile.expand(default, {**arguments, **env})
            )
            value = self.build_args.get(name, value)
            if value is not None:
                arguments[name] = value

    async def _source(self, name: str) -> tuple[Image | None, str]:
        """Return the image for FROM or COPY --from (None for scratch), and the name of its base."""
        if name == "scratch" or name.lower() in self._stages:
            return self._stages.get(name.lower(), (None, name))
        if values.image(name) == HOST_IMAGE:
            raise ValueError("`host` is your own environment, which no image can be built from")
        return await self.images.fetch(name, self.progress), name

    async def _resolve_source(self, step: Instruction, arguments: Mapping[str, str]) -> Instruction:
        """Replace a COPY's --from with an image's id, since the engine sees only one stage at a time."""
        if step.word == "ADD" and re.search(r"\w://", step.rest):
            self.progress(f"Line {step.line}: the engine fetches that URL itself, whatever allow_net says.")
        if "from" not in step.options:
            return step
        source, name = await self._source(
            containerfile.expand(step.options["from"], {**self._global_args, **arguments})
        )
        if source is None:
            raise ValueError(f"{quoted(name)} has no files")
        return replace(step, options={**step.options, "from": source.id.removeprefix("sha256:")})

    async def _apply_batch(self, image: Image | None, arguments: Mapping[str, str]) -> Image | None:
        steps = self._batch
        self._batch = []
        if not steps:
            return image
        lines = list(map(str, steps))
        used = {name: value for name, value in arguments.items() if re.search(rf"\$\{{?{name}\b", "\n".join(lines))}
        members = self.context.members if self.context and any(map(reads_context, steps)) else None
        try:
            return await self.drafts.apply_instructions(image, lines, used, members)
        except SandboxError as error:
            where = f"lines {steps[0].line} to {steps[-1].line}" if steps[1:] else f"line {steps[0].line}"
            raise SandboxError(error.reason, f"The build failed in {where}. {error.message}", error.hint) from None

    async def _run_step(self, image: Image | None, step: Instruction, arguments: Mapping[str, str]) -> Image:
        if image is None:
            raise ValueError("RUN has no programs, since the image is empty")
        sandbox = await self.network_sandbox(image)
        box = await sandbox.ensure_running(self.progress)
        await sandbox.before_command(box)
        variables = {name: value for name, value in arguments.items() if name not in image.env}
        config = await to_thread_uncancellable(
            build_network.step_config, sandbox.feature(Network), variables, image.env
        )
        argv = build_network.command(containerfile.command(step, image.config.get("Shell")))
        spec = box.plan.box.spec
        name_mounts = [mount for mount in spec.mounts if mount.target in ("/etc/hosts", "/etc/resolv.conf")]
        build_step = BuildStep(
            argv,
            lambda: build_network.members(config),
            box.connection.box,
            name_mounts,
            spec.runtime,
            spec.limits,
            self.bytes_left,
        )
        result = await sandbox.unless_destroyed(self.drafts.run(image, build_step, self.on_output))
        if isinstance(result, int):
            hint = "It was killed, perhaps for using more than `memory`." if result == 137 else FAILED_STEP_HINT
            message = printable(f"The build failed in line {step.line}, with status {result}: {step}", 400)
            raise SandboxError("build_failed", message, hint)
        self.bytes_left -= max(0, result.size - image.size)
        return result


def reads_context(step: Instruction) -> bool:
    return step.word in ("COPY", "ADD") and "from" not in step.options
