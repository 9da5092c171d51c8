"""Where a sandbox's connections leave from: this machine, or the shared gateway that runs its box.

A shared gateway checks each connection again by its own rules, and adds the administrator's secrets.
"""

from ...egress.dialer import Blocked, Dialer, DialResult, Unreachable
from ...engines.base import RemoteBox
from ...policy.hosts import Endpoint, parse_endpoint
from ...policy.network import Denial, NetworkPolicy
from ...text import printable


class EgressRoute(Dialer):
    """Dials from this machine, or through `box` if `is_remote` is set."""

    is_remote = False
    box: RemoteBox | None = None

    async def dial(self, endpoint: Endpoint, policy: NetworkPolicy, for_http: bool = False) -> DialResult:
        if not self.is_remote:
            return await super().dial(endpoint, policy, for_http)
        if denial := policy.check_name(endpoint):
            raise Blocked(denial)
        try:
            if self.box is None:
                raise ConnectionResetError
            channel, answer = await self.box.dial(endpoint)
        except OSError:
            raise Unreachable(f"{endpoint} could not be reached: the shared gateway did not answer") from None
        if answer.blocked:
            channel.close()
            why = answer.blocked
            raise Blocked(Denial(printable(why.reason, 40), printable(why.message), printable(why.hint)))
        if answer.unreachable:
            channel.close()
            raise Unreachable(printable(answer.unreachable))
        return DialResult(channel, parse_endpoint(answer.address) if answer.address else None)
