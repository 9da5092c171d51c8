"""The kernels that are compared. Each is started, asked for a result, and stopped in the same way."""

import contextlib
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.connect import write_connection_file
from jupyter_client.manager import KernelManager

PLAIN = "plain ipykernel"
Start = Callable[[], contextlib.AbstractContextManager[BlockingKernelClient]]


@contextlib.contextmanager
def running(name: str, folder: Path) -> Iterator[KernelManager]:
    manager = KernelManager(kernel_name=name)
    manager.start_kernel(cwd=str(folder), stderr=subprocess.DEVNULL)
    try:
        yield manager
    finally:
        manager.shutdown_kernel(now=True)


@contextlib.contextmanager
def managed(name: str, folder: Path) -> Iterator[BlockingKernelClient]:
    """Start a kernel, and yield a client that is connected to it."""
    with running(name, folder) as manager, connected(manager.client()) as client:
        yield client


@contextlib.contextmanager
def bare_docker(image: str) -> Iterator[BlockingKernelClient]:
    """Start ipykernel with a plain `docker run`, with its sockets in a shared folder."""
    with tempfile.TemporaryDirectory() as folder:
        file, _ = write_connection_file(f"{folder}/kernel.json", ip=f"{folder}/kernel", transport="ipc", key=b"key")
        name = Path(folder).name
        run = [
            "docker",
            "run",
            "--rm",
            "--network=none",
            f"--name={name}",
            f"--volume={folder}:{folder}",
            image,
        ]
        with subprocess.Popen(
            [*run, "python3", "-m", "ipykernel_launcher", "-f", file],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ):
            try:
                client = BlockingKernelClient()
                client.load_connection_info(json.loads(Path(file).read_text()))
                with connected(client):
                    yield client
            finally:
                subprocess.run(["docker", "kill", name], capture_output=True)


def timed_start(start: Start) -> float:
    """Return the time from asking for a kernel to the reply to its first cell."""
    started_at = time.perf_counter()
    with start() as client:
        first_cell(client)
        return time.perf_counter() - started_at


def first_cell(client: BlockingKernelClient, code: str = "1 + 1") -> None:
    client.kernel_info()  # as every frontend does first; `wait_for_ready` would add 0.2 s of sleep to both sides
    execute(client, code)


def execute(client: BlockingKernelClient, code: str) -> None:
    reply = client.execute(code, reply=True, timeout=600)
    assert isinstance(reply, dict) and reply["content"]["status"] == "ok", reply


def trivial_cell(client: BlockingKernelClient) -> float:
    """Return the time from sending a cell to having its result, its reply and the idle status."""
    started_at = time.perf_counter()
    client.execute_interactive("1 + 1", output_hook=lambda message: None, timeout=60)
    return time.perf_counter() - started_at


@contextlib.contextmanager
def connected(client: BlockingKernelClient) -> Iterator[BlockingKernelClient]:
    # ZeroMQ's default is to retry every 100 to 200 ms, which would be charged to the baselines alone.
    client.context.reconnect_ivl = 5
    client.start_channels(hb=False)
    try:
        yield client
    finally:
        client.stop_channels()
