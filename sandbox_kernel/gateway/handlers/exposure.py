"""Raw connections to a sandbox's ports."""

from ...api import exposure as e
from ...api.ports import Ended, Exposed
from .call import Call, pair


async def expose(call: Call, request: e.Expose) -> Exposed:
    await call.network()
    exposed, is_new = call.sandbox.exposures.add(request.port, request.host_port)
    if is_new:
        call.record("exposed", port=exposed.port, host_port=exposed.host_port, removed=False)
    return exposed


async def unexpose(call: Call, request: e.AtPort) -> Ended:
    last = await call.sandbox.exposures.remove(request.port)
    call.record("exposed", port=last.port, host_port=last.host_port, removed=True, connections=last.total)
    return Ended(last.port, last.open)


HANDLERS = [pair(e.EXPOSE, expose), pair(e.UNEXPOSE, unexpose)]
