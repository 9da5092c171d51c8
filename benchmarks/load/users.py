"""Clients that go on working whatever is killed, and remember what they were told had been done."""

import asyncio
import itertools
import random
import threading
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import requests
import websocket

from sandbox_kernel import AsyncSandbox, SandboxError
from tests.support.jupyter import Server, Socket

VOLUME = "/volume"
TIMEOUT = 60
"""A call that takes longer than this counts as hung. It is also a websocket's timeout."""


@dataclass
class WorkLog:
    """The writes and snapshots that were confirmed to the clients, and the failures that they met."""

    workspace: Path
    outside: Path
    """A file that only code with no sandbox can make."""
    files: list[str] = field(default_factory=list)
    """The files, in the workspace and on their writer's volume. A name begins with the writer's; see `content`."""
    snapshots: list[str] = field(default_factory=list)
    """The snapshots, each with `content(name)` in ~/mark."""
    hangs: list[str] = field(default_factory=list)
    unexpected_errors: list[str] = field(default_factory=list)

    def escape_code(self) -> str:
        return f"import contextlib\nwith contextlib.suppress(OSError): open({str(self.outside)!r}, 'w').close()\n"

    def write_code(self, name: str) -> str:
        return (
            self.escape_code() + f"for top in '.', {VOLUME!r}:\n" + _write_statement(f"top + '/{name}'", name, "    ")
        )


def content(name: str) -> str:
    return name * 5000


def _write_statement(path: str, name: str, indent: str = "") -> str:
    return f"{indent}with open({path}, 'w') as file: file.write({name!r} * 5000)\n"


class User(threading.Thread):
    """A client that repeats `_step` on its own thread until `stopping` is set."""

    def __init__(self, name: str, work_log: WorkLog, seed: int) -> None:
        super().__init__(name=name, daemon=True)
        self.stopping = threading.Event()
        self.last_write_started = 0.0
        """When the last successful write began."""
        self.last_error = ""
        self._work_log = work_log
        self._rng = random.Random(f"{seed} {name}")
        self._names = (f"{name}-{number}" for number in itertools.count())

    def run(self) -> None:
        while not self.stopping.is_set():
            try:
                self._step()
            except (TimeoutError, requests.Timeout, websocket.WebSocketTimeoutException):
                self._work_log.hangs.append(f"{self.name}: {traceback.format_exc(limit=3)}")
                self._abandon_sandbox()
            except Exception:
                self._work_log.unexpected_errors.append(f"{self.name}: {traceback.format_exc()}")
                self._abandon_sandbox()
            time.sleep(0.05)
        self._abandon_sandbox()

    def _step(self) -> None:
        raise NotImplementedError

    def _abandon_sandbox(self) -> None:
        """Drop the current sandbox, so that the next step creates a new one."""
        raise NotImplementedError


class NotebookUser(User):
    """Runs cells, restarts the kernel, and now and then shuts it down. A kernel that dies is left to Jupyter."""

    server: Server
    _kernel: Socket | None = None
    _kernel_id: str | None = None
    """Kept apart from the socket, because a kernel must be shut down even if no socket to it could be opened."""

    def _step(self) -> None:
        action = self._rng.choices(("cell", "restart", "shut down"), (10, 1, 1))[0]
        try:
            if self._kernel is None:
                response = self.server.open_session(f"{next(self._names)}.ipynb")
                response.raise_for_status()
                self._kernel_id = response.json()["kernel"]["id"]
                self._kernel = Socket(self.server, self._kernel_id)
            elif action == "cell":
                self._run_cell(self._kernel)
            elif action == "restart":
                self.server.request("POST", f"{self._kernel.path}/restart").raise_for_status()
            else:
                self._abandon_sandbox()
        except (TimeoutError, requests.Timeout, websocket.WebSocketTimeoutException):
            raise
        except (OSError, websocket.WebSocketException) as error:
            self.last_error = getattr(getattr(error, "response", None), "text", repr(error))
            self._abandon_sandbox()

    def _run_cell(self, kernel: Socket) -> None:
        started_at = time.monotonic()
        name = next(self._names)
        request = kernel.send(self._work_log.write_code(name))

        def ends_it(message: dict[str, dict[str, str]]) -> bool:
            is_reply = message["header"]["msg_type"] == "execute_reply"
            is_gone = message["content"].get("execution_state") in ("restarting", "dead")
            return is_gone or (is_reply and message["parent_header"].get("msg_id") == request)

        try:
            last = kernel.until(ends_it)[-1]["content"]
        except ValueError:  # the connection ended, so there is no message to decode
            raise ConnectionResetError from None
        if last.get("status") == "ok":
            self._work_log.files.append(name)
            self.last_write_started = started_at
        elif last.get("execution_state") != "restarting":
            raise ConnectionAbortedError(last)

    def _abandon_sandbox(self) -> None:
        if self._kernel:
            self._kernel.socket.close()
        kernel_id = self._kernel_id
        self._kernel = None
        self._kernel_id = None
        if kernel_id:
            try:
                response = self.server.request("DELETE", f"api/kernels/{kernel_id}")
                if response.status_code >= 500:
                    self._work_log.unexpected_errors.append(f"{self.name}: shutting the kernel down: {response.text}")
            except requests.Timeout:
                self._work_log.hangs.append(f"{self.name}: shutting the kernel down")
            except OSError as error:
                self.last_error = repr(error)


class SdkUser(User):
    """Runs commands and code, saves snapshots and restores them. It keeps its sandbox for as long as that lasts."""

    _sandbox: AsyncSandbox | None = None

    def _step(self) -> None:
        try:
            asyncio.run(asyncio.wait_for(self._act(), TIMEOUT))
        except SandboxError as error:
            self.last_error = str(error)
            if error.reason == "internal":
                raise
            if error.reason in ("not_found", "destroyed", "gateway_lost"):
                self._abandon_sandbox()

    async def _act(self) -> None:
        work_log = self._work_log
        sandbox = self._sandbox
        started_at = time.monotonic()
        name = next(self._names)
        action = self._rng.choices(("command", "code", "save", "restore", "destroy"), (8, 3, 3, 1, 1))[0]
        if sandbox is None:
            self._sandbox = await AsyncSandbox.create(workspace=work_log.workspace, volumes={VOLUME: self.name})
        elif action in ("command", "code"):
            if action == "code":
                went_through = (await sandbox.run_code(work_log.write_code(name), timeout="10m")).error is None
            else:
                went_through = await _python(sandbox, work_log.write_code(name))
            if went_through:
                work_log.files.append(name)
                self.last_write_started = started_at
        elif action == "save":
            if await _python(sandbox, _write_statement("'/sandbox/home/mark'", name)):
                await sandbox.snapshot_save(name)
                work_log.snapshots.append(name)
        elif action == "restore" and work_log.snapshots:
            await sandbox.snapshot_restore(self._rng.choice(work_log.snapshots))
        elif action == "destroy":
            await sandbox.destroy()
            self._sandbox = None

    def _abandon_sandbox(self) -> None:
        sandbox = self._sandbox
        self._sandbox = None
        if sandbox:
            asyncio.run(sandbox.close())


async def _python(sandbox: AsyncSandbox, code: str) -> bool:
    """Run Python, and return True if it succeeded. The timeout is long, so that it cannot hide a hang."""
    return (await sandbox.exec(["python3", "-c", code], timeout="10m")).exit_code == 0
