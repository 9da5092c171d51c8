"""Asking the shared gateway for terms, boxes and the removal of volumes."""

import asyncio
import contextlib
import random
import time
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec

from ...api import shared_gateway as s
from ...api.shared_gateway import SharedClient, error_from
from ...errors import SandboxError
from ...policy.bounded import bounded
from ...policy.regions import Region
from ...policy.settings import Settings
from ...policy.terms import REMOTE, TOKEN_VARIABLE, USER_VARIABLE, Terms
from ...text import printable
from ..base import Box, BoxContext, BoxSpec, Capabilities, Engine, EngineUnavailable, Progress
from .box import RemoteBox

HUB_VARIABLES = (TOKEN_VARIABLE, USER_VARIABLE)
"""A client is asked for these only if its profile runs there."""

_RESTART_PATIENCE = 45
"""For one that has answered before. Jupyter restarts a kernel at once, and gives its sandbox up if that fails."""
_have_answered: set[SharedClient] = set()


def apply_remote_policy(settings: Settings, variables: Mapping[str, str]) -> Settings:
    """Blocks, if the profile runs at a shared gateway."""
    if not (shared := settings.shared):
        return settings
    client = SharedClient.own(shared, variables)
    deadline = time.monotonic() + (_RESTART_PATIENCE if client in _have_answered else 0)
    while True:
        try:
            terms = client.call("terms", s.ProfileRequest(profile=shared.profile), Terms)
            _have_answered.add(client)
            return bounded(settings, terms)
        except SandboxError as error:
            if error.reason != "engine_unavailable" or time.monotonic() >= deadline:
                _have_answered.discard(client)
                raise
        time.sleep(random.uniform(0.2, 1.5))  # a whole class is waiting


def request_rule(settings: Settings, variables: Mapping[str, str], rule: str, reason: str) -> bool:
    """Blocks. Ask the administrators for a rule. False if it is not their ceiling that keeps it out."""
    if not (shared := settings.shared):
        return False
    request = s.SubmitAccessRequest(profile=shared.profile, rule=rule, reason=reason)
    return SharedClient.own(shared, variables).call("ask", request, s.AccessRequestResult).is_filed


class Remote(Engine):
    name = REMOTE
    runs_images = True
    is_automatic = False
    may_make_images = False
    variables = ()

    def __init__(self) -> None:
        self._started: set[str] = set()

    def is_present(self, variables: Mapping[str, str]) -> bool:
        return TOKEN_VARIABLE in variables

    def capabilities(self, region: Region, variables: Mapping[str, str], folder: Path) -> Capabilities:
        assert region.shared
        return Capabilities(mount=False, place=SharedClient.own(region.shared, variables).url)

    async def start(self, spec: BoxSpec, site: BoxContext, progress: Progress) -> Box:
        shared, client = site.region.shared, _client(site)
        if not (shared and client and spec.image) or spec.builder or spec.mounts:
            hint = "Install with pip, npm or conda, or ask an administrator for an image with those packages."
            raise EngineUnavailable("The shared gateway runs only its own images, and builds none.", hint)
        request = s.StartBox(
            profile=shared.profile,
            sandbox=_key(site),
            image=spec.image,
            command=list(spec.command),
            volumes=[
                s.VolumeTarget(name=each.name, target=each.target, writable=each.writable) for each in spec.volumes
            ],
            gpus=spec.gpus.count,
            **vars(spec.limits),
        )
        reader, writer = await client.stream("box", request)
        try:
            facts = await _until_started(reader, progress, client.url)
            box = RemoteBox(
                (reader, writer), await client.stream("line", s.BoxIdRequest(box=facts.id)), facts, client.url
            )
        except BaseException:
            writer.transport.abort()
            raise
        box.has_lost_its_files = facts.is_first and site.sandbox in self._started
        self._started.add(site.sandbox)
        return box

    def discard(self, site: BoxContext, volumes: Collection[str]) -> None:
        if client := _client(site):
            client.call("discard", s.VolumesRequest(sandbox=_key(site), volumes=list(volumes)), s.KeptVolumes)

    def release(self, site: BoxContext, spared: Collection[str]) -> list[str]:
        self._started.discard(site.sandbox)
        if not (client := _client(site)):
            return []
        with contextlib.suppress(SandboxError):  # it then removes them in its own time
            return client.call(
                "release", s.VolumesRequest(sandbox=_key(site), volumes=list(spared)), s.KeptVolumes
            ).places
        return [f"its volume at {client.url}, which only an administrator can open,"] * bool(spared)

    def sweep(self, gateway: str, folder: Path) -> None:
        """The shared gateway ends a box when its stream closes, and removes its volumes later."""


def _client(site: BoxContext) -> SharedClient | None:
    return SharedClient.own(site.region.shared, site.variables) if site.region.shared else None


def _key(site: BoxContext) -> str:
    return f"{site.gateway}-{site.sandbox}"


async def _until_started(reader: asyncio.StreamReader, progress: Progress, url: str) -> s.BoxInfo:
    with contextlib.suppress(OSError, ValueError):
        while True:
            event = msgspec.json.decode(await reader.readline(), type=s.BoxEvent)
            if event.error:
                raise error_from(event.error)
            if event.box:
                return event.box
            progress(printable(event.progress or ""))
    raise EngineUnavailable(f"The shared gateway at {url} hung up while the box was starting.", "Try again.")
