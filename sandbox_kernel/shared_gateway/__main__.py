"""The service's life as a process. `jupyter sandbox serve` becomes this."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import ssl
import sys
from pathlib import Path

from .. import engines
from ..aio import TaskSet
from ..api.paths import try_lock
from ..engines.poller import file_stamp
from ..errors import SandboxError
from ..text import printable
from ..workers import Workers
from .hub import Hub
from .server import REQUEST_TIMEOUT, serve_connection
from .service import Service, run_periodically
from .user_policy import LoadedSettings


class Certificate:
    def __init__(self, cert_file: str, key_file: str) -> None:
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._files = cert_file, key_file
        self._stamps = list(map(file_stamp, self._files))
        self._load(self.context)

    async def renew(self) -> None:
        if (now := list(map(file_stamp, self._files))) != self._stamps:
            self._load(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))  # a pair that is half replaced would spoil ours
            self._load(self.context)
            self._stamps = now

    def _load(self, context: ssl.SSLContext) -> None:
        try:
            context.load_cert_chain(*self._files, password="")
        except OSError as error:
            message = f"{' and '.join(self._files)} are not a certificate and its key: {error.strerror}."
            raise SandboxError("bad_settings", message, "Give PEM files that this user can read.") from None


log = logging.getLogger(__name__)


def main(path: str, only_checks: bool) -> None:
    offers = LoadedSettings(path)
    own = offers.settings.service
    certificate, hub = Certificate(own.cert_file, own.key_file), Hub(own, os.environ)
    for warning in offers.warnings():
        log.warning("%s", printable(warning))
    if only_checks:
        for name, group in offers.settings.groups.items():
            print(printable(f"{name}: {', '.join(group.profiles) or 'no profile'}"))
        return
    _claim(Path(own.state))
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))
    asyncio.run(_serve(Service(path, offers, hub), certificate))


async def _serve(service: Service, certificate: Certificate) -> None:
    loop, stopping, tasks = asyncio.get_running_loop(), asyncio.Event(), TaskSet()
    loop.set_default_executor(Workers(64))  # most only wait, for an engine or the Hub
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tasks.spawn(serve_connection(service, reader, writer))

    host, port = service.own.listen
    try:
        server = await asyncio.start_server(
            accept,
            host,
            port,
            ssl=certificate.context,
            ssl_handshake_timeout=REQUEST_TIMEOUT,
            backlog=1024,
            limit=256 * 1024,
        )
    except OSError as error:
        message = f"Cannot listen on {host}:{port}: {error.strerror}."
        raise SandboxError("in_use", message, "Change `listen` under [service].") from None
    log.info("Listening on %s:%d, for the Hub at %s.", *server.sockets[0].getsockname()[:2], service.hub.api)
    rounds = tasks.spawn(service.go_round()), tasks.spawn(run_periodically(2, certificate.renew))
    await stopping.wait()
    server.close()
    for task in rounds:
        task.cancel()
    while boxes := list(service.running.values()):
        for running in boxes:
            running.end("the shared gateway was stopped")
        await asyncio.gather(*(running.gone.wait() for running in boxes))
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(tasks.finish(), 5)
    await service.write()
    await asyncio.to_thread(engines.finish)
    # Not a return: a thread stuck in a lookup or a pull would keep the process alive.
    os._exit(0)


def _claim(state: Path) -> None:
    try:
        state.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(state, os.O_RDONLY)
    except OSError as error:
        hint = "Set `state` under [service] to a folder that this user can write."
        raise SandboxError("bad_folder", f"Cannot use {state}: {error.strerror}.", hint) from None
    if not try_lock(descriptor):
        raise SandboxError("in_use", f"Another shared gateway uses {state}.", "Give each its own `state`.")


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        main(sys.argv[1], "--check" in sys.argv[2:])
    except SandboxError as error:
        sys.exit(printable(f"Error: {error}", keep="\n"))
