"""One box's way out. Whatever the user's own gateway allows, this decides, and only this has the secrets."""

import contextlib
from collections.abc import Callable
from functools import partial

import msgspec

from ..api import shared as s
from ..egress.dialer import Dialer
from ..egress.errors import Blocked, Unreachable
from ..egress.gate import Gate, Tally
from ..egress.tunnels import carry
from ..gateway.network.lines import Lines
from ..policy.hosts import Endpoint, parse_endpoint
from ..policy.network import Denial
from ..wire import records
from ..wire.aio import Channel, Duplex
from .accounts import Account
from .offers import Offer


async def answer(channel: Duplex, value: object) -> None:
    await channel.write(records.record(records.JSON, msgspec.json.encode(value)))


class Outlet:
    """It is its gate's observer too."""

    def __init__(self, account: Account, sandbox: str, tell: Callable[[s.News], None]) -> None:
        self._account, self._sandbox = account, sandbox
        self._tell = tell
        self._lines = Lines()
        self.gate = Gate(Dialer(), self)
        self.gate.authority, self.gate.carried = account.authority, account.carried

    def follow(self, offer: Offer) -> None:
        """Connections that it no longer allows are cut."""
        gate = self.gate
        gate.vault.reserve(self._account.placeholders(offer.secrets))
        gate.vault.hold(offer.secrets)
        gate.vault.credentials, gate.policy = offer.credentials, offer.policy()
        gate.roots, gate.mirror_roots = offer.rules.roots, offer.rules.mirror_roots
        gate.inspects_all = offer.settings.profile.inspect_tls
        gate.enforce()

    async def dial(self, channel: Channel, written: str) -> None:
        with contextlib.suppress(ValueError):
            await self._lines.serve(channel, partial(self._carry, endpoint=parse_endpoint(written)))

    def blocked_by_user(self, written: str) -> None:
        with contextlib.suppress(ValueError):
            self._count("reported", parse_endpoint(written), "blocked by the user's own gateway")

    async def _carry(self, user: Duplex, endpoint: Endpoint) -> None:
        with contextlib.suppress(OSError):
            try:
                connection = await self.gate.open(endpoint, for_http=endpoint.port == 80)
            except Blocked as blocked:
                await answer(user, s.Dialled(blocked=s.Failure(**vars(blocked.denial))))
            except Unreachable as error:
                await answer(user, s.Dialled(unreachable=str(error)))
            else:
                with contextlib.closing(connection):
                    actual = None if connection.dialled.route else connection.dialled.actual
                    await answer(user, s.Dialled(address=str(actual) if actual else None))
                    await carry(user, connection, self.gate)

    async def appeal(self, endpoint: Endpoint) -> bool:
        return False

    def refused(self, endpoint: Endpoint, why: Denial) -> None:
        self._count("blocked", endpoint, why.reason)
        # A refusal to connect is in the answer to `dial`. One inside a connection has no other way to the user.
        if why.reason == "above_ceiling" and not self.gate.policy.check_name(endpoint):
            self._tell(s.News(notice=f"Blocked: {why.message}. {why.hint}"))

    def failed(self, endpoint: Endpoint, why: str) -> None:
        self._count("failed", endpoint, why)

    def withheld(self, endpoint: Endpoint, secret: str, why: str) -> None:
        self._count("withheld", endpoint, secret)

    def opened(self, endpoint: Endpoint) -> None:
        self._count("allowed", endpoint, "")

    def tally(self, endpoint: Endpoint) -> Tally:
        return self._account.count("allowed", self._sandbox, str(endpoint))

    def _count(self, event: str, endpoint: Endpoint, detail: str) -> None:
        self._account.count(event, self._sandbox, str(endpoint)).add(detail)
