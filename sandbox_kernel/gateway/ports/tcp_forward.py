"""Carrying a raw connection into a sandbox, for any client but a browser.

No byte of the client's goes in until it is known to be no browser. Until then the server may speak, as SSH and
MySQL do, but is held at the first piece that a browser could take for a page.
"""

import asyncio
import contextlib

from ...egress.splice import copy
from ...policy.visitors import SNIFFED, Visitor, could_be_a_page, judge
from ...wire.aio import Duplex, Primed

_PATIENCE = 0.5
"""For the rest of a first word. A browser writes its request in one piece."""
_LINGER = 1
_REFUSAL = """\
This port leads straight into a sandbox, so it does not serve browsers: the page would be given your Jupyter login.

To see it, make a preview:

    jupyter sandbox preview {name} {port}

If this is not a browser, send no Sec-Fetch-Site or Sec-Fetch-Dest, a User-Agent that does not begin with Mozilla/,
and at most 64 KiB of headers.
"""


class _Browser(Exception):
    pass


async def carry(visitor: Duplex, server: Duplex, name: str, port: int) -> None:
    """Until both have ended, or the visitor has gone. `name` is the sandbox's."""
    cleared = asyncio.Event()

    async def inward() -> None:
        opening = await _opening(visitor)
        cleared.set()
        with contextlib.suppress(BrokenPipeError):  # what the server said before it closed is still to be read
            await copy(Primed(visitor, opening), server)

    async def outward() -> None:
        greeting = b""
        while data := await server.read():
            if not cleared.is_set():
                greeting += data[: SNIFFED - len(greeting)]
                if could_be_a_page(greeting):
                    await cleared.wait()
            await visitor.write(data)
        visitor.end()

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(inward())
            group.create_task(outward())
    except* _Browser:
        server.close()
        await _refuse(visitor, _REFUSAL.format(name=name, port=port).encode())
    except* OSError:
        pass


async def _opening(visitor: Duplex) -> bytes:
    opening = await visitor.read()
    while opening and (verdict := judge(opening)) is not Visitor.OTHER:
        if verdict is Visitor.BROWSER:
            raise _Browser
        try:
            async with asyncio.timeout(_PATIENCE if verdict is Visitor.TOO_SHORT else None):
                more = await visitor.read()
        except TimeoutError:
            break
        if not more:  # a request that is cut short may have lost its signs, and kept its cookies
            return opening if verdict is Visitor.TOO_SHORT else b""
        opening += more
    return opening


async def _refuse(visitor: Duplex, text: bytes) -> None:
    head = (
        f"HTTP/1.1 403 Forbidden\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Length: {len(text)}\r\n"
        "X-Content-Type-Options: nosniff\r\nCache-Control: no-store\r\nConnection: close\r\n\r\n"
    )
    with contextlib.suppress(OSError, RuntimeError):  # the latter if the server's end was passed on already
        async with asyncio.timeout(_LINGER):
            await visitor.write(head.encode() + text)
            visitor.end()
            while await visitor.read():  # to close with a body unread would reset the connection, and lose the page
                pass
