"""Telling a box what it needs to use the network: certificates, placeholders, and its mirrors."""

import asyncio
import contextlib
import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from ...aio import to_thread_uncancellable
from ...egress.ca import CertificateAuthority
from ...errors import SandboxError
from ...planning import NetworkPlan
from ...policy.hosts import parse_endpoint
from ...policy.rules import Rule, RuleOverrides
from ...wire import records
from ..box.connection import AgentConnection

_PATIENCE = 10


@dataclass(frozen=True)
class GuestNetworkConfig:
    variables: Mapping[str, str]
    files: Mapping[str, str]
    mirrors: Sequence[Rule]

    @classmethod
    def of(
        cls,
        rules: NetworkPlan,
        amendments: RuleOverrides,
        env: Container[str],
        authority: CertificateAuthority,
        own: Mapping[str, str],
    ) -> "GuestNetworkConfig":
        """A preset's variables give way to those in `env`, and to `own`."""
        presets = rules.in_use(amendments)
        variables = {name: value for preset in presets for name, value in preset.env.items() if name not in env}
        files = {path: text for preset in presets for path, text in preset.files.items()}
        files[records.CA_BUNDLE] = authority.certificate + rules.certificates_for(amendments)
        return cls({**variables, **own}, files, [rule for preset in presets for rule in preset.rules if rule.port])

    @property
    def tunnels(self) -> list[tuple[int, str]]:
        """Mirrors on the host's loopback, which the guest finds at the same port on its own."""
        endpoints = (parse_endpoint(str(rule)) for rule in self.mirrors if not str(rule).startswith("*"))
        return [(at.port, str(at)) for at in endpoints if str(at.host) in ("localhost", "127.0.0.1")]


class GuestConfigSender:
    """To one box. Nothing rests on the guest's taking it, so a guest that does not is not waited for."""

    def __init__(self, link: AgentConnection) -> None:
        self.notes: list[str] = []
        self._link = link
        self._written: Mapping[str, str] = {}
        self._tunnels: list[tuple[int, str]] | None = None
        self._listening: asyncio.Task[None] | None = None
        self._sending = asyncio.Lock()

    async def send(self, parcel: GuestNetworkConfig) -> None:
        """The listeners are left to come up while the kernel starts."""
        self._link.variables = parcel.variables
        async with self._sending:
            await self._write(parcel)
            if parcel.tunnels != self._tunnels and self._link.alive:
                self._tunnels = parcel.tunnels
                self._listening = self._link.tasks.spawn(self._listen(self._listening))

    async def hand_over(self, parcel: GuestNetworkConfig) -> None:
        """Only its variables and files."""
        self._link.variables = parcel.variables
        await self._write(parcel)

    async def _write(self, parcel: GuestNetworkConfig) -> None:
        files = {**parcel.files, records.ENV_FILE: json.dumps(parcel.variables)}
        if changed := {path: text for path, text in files.items() if self._written.get(path) != text}:
            await self._ask("write", {"files": changed})
            self._written = files

    async def arrived(self) -> None:
        if self._listening and not self._listening.done():
            await asyncio.wait([self._listening])

    async def _listen(self, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await earlier
        elif not await to_thread_uncancellable(self._link.box.open_low_ports):
            self.notes.append("This box cannot have a name server, so only programs that use the proxy reach a host.")
        await self._ask("listen", {"tunnels": self._tunnels})

    async def _ask(self, service: str, request: object) -> None:
        with contextlib.suppress(SandboxError, TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                await self._link.ask(service, request)
