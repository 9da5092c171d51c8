"""Engines start boxes. This module picks one, and outside the package only the settings test an engine's name."""

import asyncio
import contextlib
import logging
import subprocess
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

from ..errors import SandboxError
from ..policy.regions import Region
from .base import (
    Box,
    BoxContext,
    BoxSpec,
    Capabilities,
    Counters,
    Device,
    Engine,
    EngineUnavailable,
    Limits,
    Mask,
    Mount,
    Overmount,
    Progress,
    Usage,
    Volume,
    writable_mount_parents,
)
from .bubblewrap.engine import Bubblewrap
from .docker.engine import Docker
from .images import (
    OWN_IMAGE_PREFIX,
    BuildStep,
    Image,
    ImageDrafts,
    Images,
    OnOutput,
    TarMembers,
    limit_writes,
    text_member,
)
from .kubernetes.engine import Kubernetes
from .linux import uid_mapping
from .linux.uid_mapping import GUEST_ID, guest_ids
from .remote import Remote

__all__ = [
    "GUEST_ID",
    "OWN_IMAGE_PREFIX",
    "VARIABLES",
    "Box",
    "BoxContext",
    "BoxSpec",
    "BuildStep",
    "Capabilities",
    "Counters",
    "Device",
    "EngineUnavailable",
    "Image",
    "ImageDrafts",
    "Images",
    "Limits",
    "Mask",
    "Mount",
    "OnOutput",
    "Overmount",
    "Progress",
    "TarMembers",
    "Usage",
    "Volume",
    "attaching",
    "boot",
    "capabilities",
    "discard",
    "expect_images",
    "finish",
    "foresee",
    "guest_ids",
    "images_at",
    "limit_writes",
    "may_overlay",
    "release",
    "runs_host",
    "survey",
    "sweep",
    "sweep_boxes",
    "text_member",
    "worth_trying",
    "writable_mount_parents",
]

_ENGINES: tuple[Engine, ...] = (Bubblewrap(), Docker(), Kubernetes(), Remote())
VARIABLES = tuple(name for engine in _ENGINES for name in engine.env_names)

log = logging.getLogger(__name__)


def worth_trying(choice: str) -> list[str]:
    """The engines that `doctor` starts a box on, for a profile with this one."""
    possible = (engine for engine in _ENGINES if engine.runs_images or sys.platform == "linux")
    automatic = [engine.name for engine in possible if engine.is_automatic]
    return automatic if choice in ("auto", *automatic) else [choice]


def capabilities(choice: str, region: Region, variables: Mapping[str, str], folder: Path) -> Capabilities:
    """Blocks. Of the engine that would run a named image."""
    engine = next(engine for engine in _ENGINES if choice == engine.name or (choice == "auto" and engine.runs_images))
    return engine.capabilities(region, variables, folder)


def runs_host(choice: str, region: Region, variables: Mapping[str, str]) -> bool:
    """Blocks. False only if `host` is sure to be refused where an image would do. A start finds out the rest."""
    if choice not in ("auto", Docker.name) or region.host or region.sync:
        return True
    if sys.platform != "linux":
        return False
    is_embedded = any(
        engine.is_automatic and not engine.runs_images and engine.is_present(variables) for engine in _ENGINES
    )
    if choice == "auto" and is_embedded:
        return True
    with contextlib.suppress(EngineUnavailable):
        return not (Docker().is_present(variables) and Docker().is_in_a_vm(region, variables))
    return True


def images_at(site: BoxContext) -> Images:
    """Blocks. Those of the engine that would run a named image there."""
    named = [engine for engine in _ENGINES if engine.name == site.region.engine and engine.runs_images]
    if found := next(filter(None, (engine.images(site) for engine in named or _ENGINES)), None):
        return found
    raise _no_images(site.region)


def expect_images(region: Region) -> None:
    """Raises at once where `images_at` is sure to."""
    if any(engine.name == region.engine and not engine.may_make_images for engine in _ENGINES):
        raise _no_images(region)


def _no_images(region: Region) -> EngineUnavailable:
    return EngineUnavailable(
        f"The engine {region.engine} cannot build or keep images.",
        "Install with pip, npm or conda and save a snapshot, or have an image with those packages built elsewhere.",
    )


def discard(site: BoxContext, volumes: Collection[str]) -> None:
    """Blocks. See `Engine.discard_volumes`."""
    for engine in _ENGINES:
        engine.discard_volumes(site, volumes)


def foresee() -> None:
    """Blocks. See `Engine.warm_up`. A start meets any error again, and reports it."""
    for engine in _ENGINES:
        with contextlib.suppress(SandboxError, OSError, subprocess.SubprocessError):
            engine.warm_up()


def finish() -> None:
    """Blocks. See `Engine.finish`."""
    for engine in _ENGINES:
        engine.finish()


def release(site: BoxContext, spared: Collection[str]) -> list[str]:
    """Blocks. See `Engine.release_volumes`."""
    return [place for engine in _ENGINES for place in engine.release_volumes(site, spared)]


async def boot(choice: str, spec: BoxSpec, site: BoxContext, greeting: tuple[bytes, bytes], progress: Progress) -> Box:
    """Start a box, send it the first of `greeting`, and return it once it has answered with the second.

    "auto" takes the first engine on which that really works.
    """
    refusals = []
    is_elsewhere = site.region.host or site.region.sync
    for engine in _candidates(choice, spec, site):
        if engine.supports_overlays or not any(mount.below for mount in spec.mounts):
            try:
                if is_elsewhere and not engine.runs_images:
                    hint = 'Take `engine` out of the region, or make it "docker".'
                    raise EngineUnavailable(f"{engine.name} runs only here, and takes no `host` or `sync`.", hint)
                return await _greet(await engine.start(spec, site, progress), *greeting)
            except EngineUnavailable as refusal:
                refusals.append(refusal)
    if len(refusals) == 1:
        raise refusals[0]
    raise EngineUnavailable(
        "No sandbox engine works here. " + " ".join(refusal.message for refusal in refusals),
        " Or: ".join(refusal.hint for refusal in refusals),
    )


def may_overlay(choice: str, spec: BoxSpec, site: BoxContext) -> bool:
    """Whether it is worth trying. If not, or if `boot` finds no engine, the files must be copied."""
    return any(engine.supports_overlays for engine in _candidates(choice, spec, site))


def attaching(choice: str, spec: BoxSpec, site: BoxContext) -> str | None:
    """The engine that `boot` would try first, if its boxes may take folders later."""
    return next((engine.name for engine in _candidates(choice, spec, site)[:1] if engine.supports_hot_mount), None)


def _candidates(choice: str, spec: BoxSpec, site: BoxContext) -> list[Engine]:
    is_plain = not (spec.image or spec.runtime or site.region.host or site.region.sync)
    if choice != "auto":
        return [engine for engine in _ENGINES if engine.name == choice]
    return [engine for engine in _ENGINES if engine.is_automatic and (engine.runs_images or is_plain)]


async def _greet(box: Box, hello: bytes, expected: bytes) -> Box:
    try:
        box.writer.write(hello)
        answer = b""
        while len(answer) < len(expected) and (more := await box.read()):
            answer += more
        if answer == expected:
            await box.started()
            return box
    except BaseException:
        await asyncio.shield(box.stop())
        raise
    await box.stop()
    raise box.explain_failure() or SandboxError(
        "start_failed",
        f"Python did not start in the sandbox:\n{box.stderr.text() or 'It printed no error.'}",
        "The image needs Python 3.9 or newer, as `python3`. `jupyter sandbox doctor` checks the rest.",
    )


def survey(variables: Mapping[str, str]) -> list[tuple[str, bool, bool]]:
    """Blocks. Each engine's name, whether it is there to be tried, and whether it runs images."""
    found = ((engine, engine.is_present(variables)) for engine in _ENGINES)
    return [(engine.name, is_here, engine.runs_images) for engine, is_here in found if is_here or engine.is_automatic]


def sweep_boxes(gateway: str, folder: Path) -> None:
    """Blocks. See `Engine.sweep_boxes`."""
    for engine in _ENGINES:
        try:
            engine.sweep_boxes(gateway, folder)
        except EngineUnavailable as refusal:
            log.warning("Could not remove the boxes that were left: %s", refusal.message)


def sweep(gateway: str, folder: Path) -> bool:
    """Remove what a dead gateway left on any engine. False means that it is worth trying again later."""
    clean = True
    for engine in _ENGINES:
        try:
            engine.sweep(gateway, folder)
        except EngineUnavailable as refusal:
            log.warning("Could not clean up after gateway %s: %s", gateway, refusal.message)
            clean = False
        except Exception:
            log.exception("Could not clean up after gateway %s on %s", gateway, engine.name)
            clean = False
    uid_mapping.sweep(gateway)
    return clean
