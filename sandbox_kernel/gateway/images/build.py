"""Carrying out a Containerfile."""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace

from ...aio import to_thread_uncancellable
from ...api.images import FAILED_STEP_HINT
from ...engines import BuildStep, Image, ImageDrafts, Images, OnOutput, Progress
from ...errors import SandboxError
from ...policy import values
from ...policy.regions import HOST_IMAGE
from ...text import printable, quoted
from ..network.network import Network
from ..sandbox.sandbox import Sandbox
from . import build_network, containerfile
from .containerfile import Instruction, Recipe, Stage
from .context import BuildContext

_SHOWN = 200


@dataclass
class Build:
    images: Images
    drafts: ImageDrafts
    context: BuildContext | None
    given: Mapping[str, str]
    """Values for ARG."""
    door: Callable[[Image], Awaitable[Sandbox]]
    """The sandbox whose network the steps have, given the image of the step at hand."""
    room: int
    on_output: OnOutput
    progress: Progress
    base: str = ""
    """What the last stage began as."""
    _shared: dict[str, str] = field(default_factory=dict)
    _stages: dict[str, tuple[Image | None, str]] = field(default_factory=dict)
    _at: Instruction | None = None
    _waiting: list[Instruction] = field(default_factory=list)
    """For the engine, which is quicker with several at once."""

    async def run(self, recipe: Recipe) -> Image:
        try:
            for self._at in recipe.arguments:
                self._declare(self._at, self._shared, {})
            for number, stage in enumerate(recipe.stages):
                image = await self._stage(stage)
                self._stages |= dict.fromkeys(filter(None, (str(number), stage.name)), (image, self.base))
        except ValueError as error:
            assert self._at
            message = printable(f"In line {self._at.line}, {error}.")
            raise SandboxError("bad_containerfile", message, "Correct it, or give `--build-arg`.") from None
        if image is None:
            raise SandboxError("bad_containerfile", "The image would be empty.", "Add an instruction after FROM.")
        return image

    async def _stage(self, stage: Stage) -> Image | None:
        await self._begin(stage.start)
        image, self.base = await self._source(containerfile.expand(stage.base, self._shared))
        if image and image.config.get("OnBuild"):
            raise ValueError(f"{self.base} has ONBUILD instructions, which are not supported")
        arguments: dict[str, str] = {}
        for step in stage.steps:
            if step.word in ("RUN", "ARG"):
                image = await self._catch_up(image, arguments)
            await self._begin(step)
            if step.word == "ARG":
                self._declare(step, arguments, image.env if image else {})
            elif step.word == "RUN":
                image = await self._run(image, step, arguments)
            else:
                self._waiting.append(await self._resolved(step, arguments))
        return await self._catch_up(image, arguments)

    async def _begin(self, step: Instruction) -> None:
        self._at = step
        await self.on_output(printable(f"[{step.line}] {step}", _SHOWN).encode() + b"\n")

    def _declare(self, step: Instruction, arguments: dict[str, str], env: Mapping[str, str]) -> None:
        for name, default in containerfile.declared(step):
            value = self._shared.get(name) if default is None else containerfile.expand(default, {**arguments, **env})
            if (value := self.given.get(name, value)) is not None:
                arguments[name] = value

    async def _source(self, name: str) -> tuple[Image | None, str]:
        if name == "scratch" or name.lower() in self._stages:
            return self._stages.get(name.lower(), (None, name))
        if values.image(name) == HOST_IMAGE:
            raise ValueError("`host` is your own environment, which no image can be built from")
        return await self.images.fetch(name, self.progress), name

    async def _resolved(self, step: Instruction, arguments: Mapping[str, str]) -> Instruction:
        """The engine sees one stage at a time, so it is told the others by their ids."""
        if step.word == "ADD" and re.search(r"\w://", step.rest):
            self.progress(f"Line {step.line}: the engine fetches that URL itself, whatever allow_net says.")
        if "from" not in step.options:
            return step
        source, name = await self._source(containerfile.expand(step.options["from"], {**self._shared, **arguments}))
        if source is None:
            raise ValueError(f"{quoted(name)} has no files")
        return replace(step, options={**step.options, "from": source.id.removeprefix("sha256:")})

    async def _catch_up(self, image: Image | None, arguments: Mapping[str, str]) -> Image | None:
        steps, self._waiting = self._waiting, []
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

    async def _run(self, image: Image | None, step: Instruction, arguments: Mapping[str, str]) -> Image:
        if image is None:
            raise ValueError("RUN has no programs, since the image is empty")
        door = await self.door(image)
        box = await door.ensure_running(self.progress)
        await door.before_command(box)
        connection, plan = box.connection, box.plan
        own = {name: value for name, value in arguments.items() if name not in image.env}
        parcel = await to_thread_uncancellable(build_network.parcel, door.feature(Network), own, image.env)
        argv = build_network.command(containerfile.command(step, image.config.get("Shell")))
        spec = plan.box.spec
        names = [mount for mount in spec.mounts if mount.target in ("/etc/hosts", "/etc/resolv.conf")]
        wanted = BuildStep(
            argv, lambda: build_network.members(parcel), connection.box, names, spec.runtime, spec.limits, self.room
        )
        made = await door.unless_destroyed(self.drafts.run(image, wanted, self.on_output))
        if isinstance(made, int):
            hint = "It was killed, perhaps for using more than `memory`." if made == 137 else FAILED_STEP_HINT
            message = printable(f"The build failed in line {step.line}, with status {made}: {step}", 400)
            raise SandboxError("build_failed", message, hint)
        self.room -= max(0, made.size - image.size)
        return made


def reads_context(step: Instruction) -> bool:
    return step.word in ("COPY", "ADD") and "from" not in step.options
