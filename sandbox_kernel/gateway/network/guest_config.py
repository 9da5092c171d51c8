"""What a box needs in order to use the network (certificates, placeholders and mirrors), and sending it there."""

import asyncio
import json
import logging
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from ...aio import to_thread_uncancellable
from ...egress.tls import CertificateAuthority
from ...errors import SandboxError
from ...planning import NetworkPlan
from ...policy.hosts import parse_endpoint
from ...policy.rules import Rule, RuleOverrides
from ...wire import records
from ..box.connection import AgentConnection

log = logging.getLogger(__name__)

_REPLY_SECONDS = 10


@dataclass(frozen=True)
class GuestNetworkConfig:
    """Environment variables, files by their paths in the guest, and the rules for the presets' mirrors."""

    variables: Mapping[str, str]
    files: Mapping[str, str]
    mirrors: Sequence[Rule]

    @classmethod
    def of(
        cls,
        rules: NetworkPlan,
        overrides: RuleOverrides,
        env: Container[str],
        authority: CertificateAuthority,
        own: Mapping[str, str],
    ) -> "GuestNetworkConfig":
        """Build the configuration for these rules.

        The variables in `env` and in `own` take priority over a preset's.
        """
        presets = rules.in_use(overrides)
        variables = {name: value for preset in presets for name, value in preset.env.items() if name not in env}
        files = {path: text for preset in presets for path, text in preset.files.items()}
        files[records.CA_BUNDLE] = authority.certificate + rules.certificates_for(overrides)
        return cls({**variables, **own}, files, [rule for preset in presets for rule in preset.rules if rule.port])

    @property
    def tunnels(self) -> list[tuple[int, str]]:
        """The port and address of each mirror on the host's loopback. The guest finds it at that port on its own."""
        endpoints = (parse_endpoint(str(rule)) for rule in self.mirrors if not str(rule).startswith("*"))
        return [(at.port, str(at)) for at in endpoints if str(at.host) in ("localhost", "127.0.0.1")]


class GuestConfigSender:
    """Sends the network configuration to one box.

    No rule depends on the guest applying it, so a guest that fails or is slow to answer is not waited for.
    """

    def __init__(self, connection: AgentConnection) -> None:
        self.notes: list[str] = []
        self._connection = connection
        self._written: Mapping[str, str] = {}
        self._tunnels: list[tuple[int, str]] | None = None
        self._listening: asyncio.Task[None] | None = None
        self._sending = asyncio.Lock()

    @property
    def is_connected(self) -> bool:
        return self._connection.alive

    async def send(self, config: GuestNetworkConfig) -> None:
        """Send the variables and files, and start the guest's listeners in the background while the kernel starts."""
        self._connection.variables = config.variables
        async with self._sending:
            await self._write(config)
            if config.tunnels != self._tunnels and self._connection.alive:
                self._tunnels = config.tunnels
                self._listening = self._connection.tasks.spawn(self._listen(self._listening))

    async def send_files(self, config: GuestNetworkConfig) -> None:
        """Send only the variables and files."""
        self._connection.variables = config.variables
        await self._write(config)

    async def _write(self, config: GuestNetworkConfig) -> None:
        files = {**config.files, records.ENV_FILE: json.dumps(config.variables)}
        if changed := {path: text for path, text in files.items() if self._written.get(path) != text}:
            await self._ask("write", {"files": changed})
            self._written = files

    async def wait_for_listeners(self) -> None:
        """Wait until the guest's listeners have started."""
        if self._listening and not self._listening.done():
            await asyncio.wait([self._listening])

    async def _listen(self, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await earlier
        elif not await to_thread_uncancellable(self._connection.box.open_low_ports):
            self.notes.append("This box cannot have a name server, so only programs that use the proxy reach a host.")
        await self._ask("listen", {"tunnels": self._tunnels})

    async def _ask(self, service: str, request: object) -> None:
        try:
            async with asyncio.timeout(_REPLY_SECONDS):
                await self._connection.ask(service, request)
        except (SandboxError, TimeoutError) as error:
            # Only the error's type is logged, since the guest's message may quote the request.
            log.debug("The guest did not take the network's %r request (%s)", service, type(error).__name__)
