"""What a test does in the place of a fake box's code."""

import contextlib
import json

import h11

from sandbox_kernel.wire.http import HttpPeer


async def as_guest(rig, caller, operation, /, **request):
    """Call the gateway on the stream of the caller's box, as its code would. Return the result, or the error."""
    body = json.dumps(request).encode()
    headers = [("Host", "gateway"), ("Content-Length", str(len(body)))]
    head = h11.Request(method="POST", target=f"/operations/{operation}", headers=headers)
    with contextlib.closing(rig.box_of(caller)._stream.open("api")) as channel:
        peer = HttpPeer(channel, server=False)
        await peer.send(head, h11.Data(body), h11.EndOfMessage())
        await peer.receive()
        reply = json.loads((await peer.body(1 << 20)).splitlines()[-1])
    return reply["error"] if "error" in reply else reply["result"]
