"""The operations that `jupyter sandbox ssh` needs besides `exec` and `shell`."""

import asyncio
import contextlib

from ...api import commands as c
from ...api import messages as m
from ...api.ports import TUNNEL, PortRequest
from ...planning.environment import PYTHON
from ...wire import records
from ..call import Call, pair
from ..network.network import Network
from ..ports.port_forwards import forward_tcp
from . import ops

_SFTP = f"import sys; sys.path.append({records.BUNDLE!r}); from {records.PACKAGE}.guest.files.sftp import main; main()"


class _CallStream:
    """A call's input and its events, as one two-way stream."""

    def __init__(self, call: Call) -> None:
        self._emit = call.emit
        self._records = call.input.records()
        self._ending: asyncio.Future[None] | None = None

    async def read(self) -> bytes:
        async for _, data in self._records:
            return data
        return b""

    async def write(self, data: bytes) -> None:
        if self._ending:
            raise BrokenPipeError
        await self._emit(m.Event(stdout=data))

    def end(self) -> None:
        self._ending = self._ending or asyncio.create_task(self._send_end())

    def close(self) -> None:
        if self._ending:
            self._ending.cancel()

    abort = close

    async def _send_end(self) -> None:
        with contextlib.suppress(OSError):
            await self._emit(m.Event(stdout=b""))


async def tunnel(call: Call, request: PortRequest) -> m.Nothing:
    """Join the caller to a port in the sandbox, for `ssh -L`."""
    sandbox = call.sandbox
    server = await sandbox.feature(Network).ingress.dial(request.port)
    with contextlib.closing(server), contextlib.closing(_CallStream(call)) as caller:
        sandbox.touch()
        await sandbox.unless_destroyed(forward_tcp(caller, server, sandbox.identity.name, request.port))
    return m.Nothing()


async def sftp(call: Call, request: m.Addressed) -> c.ExecResult:
    """Run the SFTP server in the guest, on the caller's input and output."""
    run = c.Exec(command=[PYTHON, "-I", "-S", "-c", _SFTP], stream=True, live_input=True)
    connection, command = await ops.prepare(call, run)
    record = ops.begin(call, "exec", "sftp")
    return await ops.run_to_end(call, connection, command, run, record, None)


HANDLERS = [pair(TUNNEL, tunnel), pair(c.SFTP, sftp)]
