"""The engines that one gateway has, and the choice among them."""

import contextlib
import logging
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..aio import uncancellable
from ..errors import SandboxError
from ..policy.regions import Region
from .base import Box, BoxContext, BoxSpec, Capabilities, Engine, EngineUnavailable, Progress
from .images import ImageEngine, Images
from .linux import uid_mapping

log = logging.getLogger(__name__)


class EngineSummary(NamedTuple):
    name: str
    is_present: bool
    runs_images: bool


class EngineRegistry:
    """Passes each request to the right engine, so that no caller needs to know an engine by name.

    A `choice` is the value of the `engine` setting: an engine's name, or "auto". Plain methods may block, unless they
    only compare settings.
    """

    def __init__(self, engines: Sequence[Engine]) -> None:
        """The order of `engines` is the order in which "auto" tries them."""
        self._engines = tuple(engines)

    @property
    def env_names(self) -> list[str]:
        """The environment variables that say where the engines are."""
        return [name for engine in self._engines for name in engine.env_names]

    def list_engines(self, env: Mapping[str, str]) -> list[EngineSummary]:
        """Describe the engines that "auto" may choose, and any other that is installed."""
        summaries = []
        for engine in self._engines:
            is_present = engine.is_present(env)
            if is_present or engine.is_automatic:
                summaries.append(EngineSummary(engine.name, is_present, engine.runs_images))
        return summaries

    def names_to_check(self, choice: str) -> list[str]:
        """Name the engines on which `doctor` starts a box."""
        automatic = [engine.name for engine in self._chosen("auto") if engine.runs_images or sys.platform == "linux"]
        return automatic if choice in ("auto", *automatic) else [choice]

    def capabilities(self, choice: str, region: Region, env: Mapping[str, str], folder: Path) -> Capabilities:
        """Return what the engine that would run a named image can do."""
        engine = next(engine for engine in self._chosen(choice) if engine.runs_images or choice != "auto")
        return engine.capabilities(region, env, folder)

    def runs_host(self, choice: str, region: Region, env: Mapping[str, str]) -> bool:
        """Return False if the `host` image is sure to be refused where another image would work."""
        if _is_remote(region):
            return True
        engines = self._chosen(choice)
        if sys.platform == "linux" and any(not engine.runs_images and engine.is_present(env) for engine in engines):
            return True
        return all(engine.runs_host(region, env) for engine in engines)

    def may_overlay(self, choice: str, spec: BoxSpec, context: BoxContext) -> bool:
        """Return True if a spec with overlay mounts is worth trying."""
        return any(engine.supports_overlays for engine in self._candidates(choice, spec, context))

    def hot_mounting_engine(self, choice: str, spec: BoxSpec, context: BoxContext) -> str | None:
        """Name the engine that `boot` would try first, if its boxes may take mounts after they have started."""
        candidates = self._candidates(choice, spec, context)
        return candidates[0].name if candidates and candidates[0].supports_hot_mount else None

    async def boot(
        self, choice: str, spec: BoxSpec, context: BoxContext, greeting: tuple[bytes, bytes], progress: Progress
    ) -> Box:
        """Start a box, send it the first part of `greeting`, and return it once it has answered with the second.

        "auto" takes the first engine on which that works. An error or a cancellation leaves no box behind.
        """
        needs_overlays = any(mount.below for mount in spec.mounts)
        refusals = []
        for engine in self._candidates(choice, spec, context):
            if needs_overlays and not engine.supports_overlays:
                continue
            try:
                if _is_remote(context.region) and not engine.runs_images:
                    hint = 'Take `engine` out of the region, or make it "docker".'
                    raise EngineUnavailable(f"{engine.name} runs only here, and takes no `host` or `sync`.", hint)
                log.debug("Starting the box %s on %s", context.box, engine.name)
                return await _greet(await engine.start(spec, context, progress), *greeting)
            except EngineUnavailable as refusal:
                log.debug("The engine %s is unavailable: %r", engine.name, refusal.message)
                refusals.append(refusal)
        if len(refusals) == 1:
            raise refusals[0]
        raise EngineUnavailable(
            "No sandbox engine works here. " + " ".join(refusal.message for refusal in refusals),
            " Or: ".join(refusal.hint for refusal in refusals),
        )

    def images(self, context: BoxContext) -> Images:
        """Return the image store of the engine that would run a named image in this region."""
        named = [engine for engine in self._engines if engine.name == context.region.engine and engine.runs_images]
        for engine in named or self._engines:
            if isinstance(engine, ImageEngine):
                return engine.images(context)
        raise _no_images(context.region)

    def require_images(self, region: Region) -> None:
        """Raise at once if `images` is sure to fail for this region."""
        for engine in self._engines:
            if engine.name == region.engine and engine.runs_images and not isinstance(engine, ImageEngine):
                raise _no_images(region)

    def discard_volumes(self, context: BoxContext, names: Collection[str]) -> None:
        """Call `Engine.discard_volumes` on every engine."""
        for engine in self._engines:
            engine.discard_volumes(context, names)

    def release_volumes(self, context: BoxContext, spared: Collection[str]) -> list[str]:
        """Call `Engine.release_volumes` on every engine, and return where the spared volumes are."""
        return [place for engine in self._engines for place in engine.release_volumes(context, spared)]

    def warm_up(self) -> None:
        """Call `Engine.warm_up` on every engine. Errors are ignored, since a start meets them again."""
        for engine in self._engines:
            with contextlib.suppress(SandboxError, OSError, subprocess.SubprocessError):
                engine.warm_up()

    def finish(self) -> None:
        """Call `Engine.finish` on every engine."""
        for engine in self._engines:
            engine.finish()

    def sweep_boxes(self, gateway: str, folder: Path) -> None:
        """Call `Engine.sweep_boxes` on every engine."""
        for engine in self._engines:
            try:
                engine.sweep_boxes(gateway, folder)
            except EngineUnavailable as refusal:
                log.warning("Could not remove the boxes that were left: %s", refusal.message)

    def sweep(self, gateway: str, folder: Path) -> bool:
        """Remove what a dead gateway left on any engine. Return False if that should be tried again later."""
        is_clean = True
        for engine in self._engines:
            try:
                engine.sweep(gateway, folder)
            except EngineUnavailable as refusal:
                log.warning("Could not clean up after gateway %s: %s", gateway, refusal.message)
                is_clean = False
            except Exception:
                log.exception("Could not clean up after gateway %s on %s", gateway, engine.name)
                is_clean = False
        uid_mapping.sweep(gateway)
        return is_clean

    def _chosen(self, choice: str) -> list[Engine]:
        if choice == "auto":
            return [engine for engine in self._engines if engine.is_automatic]
        return [engine for engine in self._engines if engine.name == choice]

    def _candidates(self, choice: str, spec: BoxSpec, context: BoxContext) -> list[Engine]:
        """List the engines to try for a box, in order."""
        needs_images = choice == "auto" and (spec.image or spec.runtime or _is_remote(context.region))
        return [engine for engine in self._chosen(choice) if engine.runs_images or not needs_images]


def _is_remote(region: Region) -> bool:
    return bool(region.host or region.sync)


def _no_images(region: Region) -> EngineUnavailable:
    return EngineUnavailable(
        f"The engine {region.engine} cannot build or keep images.",
        "Install with pip, npm or conda and save a snapshot, or have an image with those packages built elsewhere.",
    )


async def _greet(box: Box, hello: bytes, expected: bytes) -> Box:
    """Return the box once it has given the expected answer. Otherwise stop it and raise."""
    try:
        box.writer.write(hello)
        answer = b""
        while len(answer) < len(expected) and (more := await box.read()):
            answer += more
        if answer == expected:
            await box.started()
            return box
    except BaseException:
        await uncancellable(box.stop())
        raise
    await uncancellable(box.stop())
    raise box.explain_failure() or SandboxError(
        "start_failed",
        f"Python did not start in the sandbox:\n{box.stderr.text() or 'It printed no error.'}",
        "The image needs Python 3.9 or newer, as `python3`. `jupyter sandbox doctor` checks the rest.",
    )
