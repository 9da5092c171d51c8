"""A large wheel from a preset's host, whose TLS the gateway terminates, beside the same download made directly."""

import contextlib
import http.server
import multiprocessing
import os
import shutil
import ssl
import sys
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from jupyter_client.blocking.client import BlockingKernelClient

from tests.support.internet import Internet
from tests.support.web import wheel

from .contenders import execute, managed
from .measure import MIB, interleaved, report, timed
from .rig import KERNEL, Rig, User

SIZE_IN_MIB = 512
_CLIENT = """
import subprocess, sys, tempfile
def run(command):
    with tempfile.TemporaryDirectory(dir='.') as folder:
        subprocess.run(command.format(folder=folder), shell=True, check=True, capture_output=True)
"""


def run(rig: Rig, rounds: int) -> list[bool]:
    with contextlib.ExitStack() as stack:
        user = stack.enter_context(User(engine="bubblewrap"))
        internet = stack.enter_context(Internet(user))
        name = _publish(user.root / "index")
        port = stack.enter_context(_server(user.root / "index", internet.context("localhost", "index.test")))
        internet.routes = {"index.test:443": port}
        internet.configure()
        os.environ.update(PIP_INDEX_URL="https://index.test/simple", PIP_CONFIG_FILE=os.devnull)
        sandboxed = stack.enter_context(managed(KERNEL, user.workspace))
        os.environ.update(dict.fromkeys(("SSL_CERT_FILE", "PIP_CERT", "CURL_CA_BUNDLE"), str(user.home / "ca.pem")))
        plain = stack.enter_context(managed("python3", user.workspace))
        ways = {"direct": (plain, f"https://localhost:{port}"), "preset": (sandboxed, "https://index.test")}
        for client, _ in ways.values():
            execute(client, _CLIENT)
        options = "-q --no-cache-dir --no-deps --index-url URL/simple large"
        commands = {
            "pip download": f"{sys.executable} -m pip download --disable-pip-version-check -d {{folder}} {options}",
            "uv pip install": f"{sys.executable} -m uv pip install --target {{folder}} {options}",
            "curl, to a file": f"curl -fsS -o {{folder}}/{name} URL/simple/large/{name}",
        }
        met = []
        for label, command in commands.items():
            contenders = {
                way: partial(_time, client, command.replace("URL", url)) for way, (client, url) in ways.items()
            }
            times = interleaved(contenders, rounds)
            met.append(report(f"{SIZE_IN_MIB} MiB by {label}", times["preset"], "direct", times["direct"], 2))
    return met


def _time(client: BlockingKernelClient, command: str) -> float:
    return timed(partial(execute, client, f"run({command!r})"))


def _publish(root: Path) -> str:
    """Write an index with one wheel, which is stored and not compressed so that unpacking hides nothing."""
    name, small = wheel("large")
    folder = root / "simple/large"
    folder.mkdir(parents=True)
    (folder / name).write_bytes(small)
    with zipfile.ZipFile(folder / name, "a") as archive, archive.open("large.bin", "w") as member:
        for _ in range(SIZE_IN_MIB):
            member.write(os.urandom(MIB))
    return str(name)


class _Files(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def copyfile(self, source, outputfile):  # type: ignore[no-untyped-def]
        with contextlib.suppress(OSError):
            shutil.copyfileobj(source, outputfile, MIB)

    def log_message(self, *arguments: object) -> None:
        pass


@contextlib.contextmanager
def _server(root: Path, context: ssl.SSLContext) -> Iterator[int]:
    """Serve the folder from a process of its own, and yield the port."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(_Files, directory=str(root))) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield server.server_port
        finally:
            process.kill()
