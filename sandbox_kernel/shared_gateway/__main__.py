"""The shared gateway as a process. `jupyter sandbox serve` executes this module."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import ssl
import sys
from pathlib import Path

from ..aio import TaskSet, wait_at_most
from ..api.paths import try_lock
from ..engines import default_engines
from ..engines.poller import file_stamp
from ..errors import SandboxError
from ..text import printable
from ..workers import Workers
from .hub import Hub
from .server import REQUEST_TIMEOUT, serve_connection
from .service import Service, run_periodically
from .user_policy import LoadedSettings

log = logging.getLogger(__name__)


class Certificate:
    """The service's TLS certificate, which may be renewed on disk while the service runs."""

    def __init__(self, cert_file: str, key_file: str) -> None:
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._files = cert_file, key_file
        self._stamps = list(map(file_stamp, self._files))
        self._load(self.context)

    async def reload_if_changed(self) -> None:
        if (now := list(map(file_stamp, self._files))) != self._stamps:
            # Try a spare context first: loading a pair that is only half replaced would break ours.
            self._load(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
            self._load(self.context)
            self._stamps = now

    def _load(self, context: ssl.SSLContext) -> None:
        try:
            context.load_cert_chain(*self._files, password="")
        except OSError as error:
            message = f"{' and '.join(self._files)} are not a certificate and its key: {error.strerror}."
            raise SandboxError("bad_settings", message, "Give PEM files that this user can read.") from None


def main(path: str, only_checks: bool) -> None:
    """Serve until SIGTERM or SIGINT. With `only_checks`, validate the settings, list the groups and return."""
    loaded_settings = LoadedSettings(path)
    options = loaded_settings.settings.service
    certificate = Certificate(options.cert_file, options.key_file)
    hub = Hub(options, os.environ)
    for warning in loaded_settings.warnings():
        log.warning("%s", printable(warning))
    if only_checks:
        for name, group in loaded_settings.settings.groups.items():
            print(printable(f"{name}: {', '.join(group.profiles) or 'no profile'}"))
        return
    _lock_state_folder(Path(options.state))
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 1 << 20), hard_limit))
    asyncio.run(_serve(Service(path, loaded_settings, hub, default_engines()), certificate))


async def _serve(service: Service, certificate: Certificate) -> None:
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    tasks = TaskSet()
    loop.set_default_executor(Workers(64))  # most threads only wait, for an engine or the Hub
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tasks.spawn(serve_connection(service, reader, writer))

    host, port = service.options.listen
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
    periodic_tasks = (
        tasks.spawn(service.run_periodic_tasks()),
        tasks.spawn(run_periodically(2, certificate.reload_if_changed)),
    )
    await stopping.wait()
    server.close()
    for task in periodic_tasks:
        task.cancel()
    while boxes := list(service.boxes.values()):
        for hosted in boxes:
            hosted.end("the shared gateway was stopped")
        await asyncio.gather(*(hosted.gone.wait() for hosted in boxes))
    await wait_at_most(5, tasks.finish())
    await service.flush()
    await asyncio.to_thread(service.engines.finish)
    # Exit at once: a thread stuck in a lookup or a pull would keep the process alive.
    os._exit(0)


def _lock_state_folder(state: Path) -> None:
    """Lock the state folder for the life of this process, so that two services cannot share it."""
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
    if "--debug" in sys.argv[2:]:
        # Only our own loggers: a library's debug output may hold a secret.
        logging.getLogger("sandbox_kernel").setLevel(logging.DEBUG)
    try:
        main(sys.argv[1], "--check" in sys.argv[2:])
    except SandboxError as error:
        sys.exit(printable(f"Error: {error}", keep="\n"))
