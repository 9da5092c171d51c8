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
PATIENCE = 60
"""A call that takes longer hangs. It is also a websocket's timeout."""


@dataclass
class Promises:
    workspace: Path
    outside: Path
    """A file that only code with no sandbox can make."""
    files: list[str] = field(default_factory=list)
    """Each is in the workspace and on its writer's volume, begins with that one's name, and holds `content(name)`."""
    snapshots: list[str] = field(default_factory=list)
    """Each has `content(name)` in ~/mark."""
    hangs: list[str] = field(default_factory=list)
    surprises: list[str] = field(default_factory=list)

    def escaping(self) -> str:
        return f"import contextlib\nwith contextlib.suppress(OSError): open({str(self.outside)!r}, 'w').close()\n"

    def writing(self, name: str) -> str:
        return self.escaping() + f"for top in '.', {VOLUME!r}:\n" + _writing(f"top + '/{name}'", name, "    ")


def content(name: str) -> str:
    return name * 5000


def _writing(path: str, name: str, indent: str = "") -> str:
    return f"{indent}with open({path}, 'w') as file: file.write({name!r} * 5000)\n"


class User(threading.Thread):
    def __init__(self, name: str, promises: Promises, seed: int) -> None:
        super().__init__(name=name, daemon=True)
        self.leaving = threading.Event()
        self.served = 0.0
        """When the last write began that went through."""
        self.last_error = ""
        self._promises, self._chance = promises, random.Random(f"{seed} {name}")
        self._names = (f"{name}-{number}" for number in itertools.count())

    def run(self) -> None:
        while not self.leaving.is_set():
            try:
                self._step()
            except (TimeoutError, requests.Timeout, websocket.WebSocketTimeoutException):
                self._promises.hangs.append(f"{self.name}: {traceback.format_exc(limit=3)}")
                self._give_up()
            except Exception:
                self._promises.surprises.append(f"{self.name}: {traceback.format_exc()}")
                self._give_up()
            time.sleep(0.05)
        self._give_up()

    def _step(self) -> None:
        raise NotImplementedError

    def _give_up(self) -> None:
        """The next step begins with a new sandbox."""
        raise NotImplementedError


class NotebookUser(User):
    """Runs cells, restarts the kernel, and now and then shuts it down. A kernel that dies is left to Jupyter."""

    server: Server
    _kernel: Socket | None = None
    _kernel_id: str | None = None
    """There is a kernel to shut down even if no socket to it could be opened."""

    def _step(self) -> None:
        action = self._chance.choices(("cell", "restart", "shut down"), (10, 1, 1))[0]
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
                self._give_up()
        except (TimeoutError, requests.Timeout, websocket.WebSocketTimeoutException):
            raise
        except (OSError, websocket.WebSocketException) as error:
            self.last_error = getattr(getattr(error, "response", None), "text", repr(error))
            self._give_up()

    def _run_cell(self, kernel: Socket) -> None:
        began, name = time.monotonic(), next(self._names)
        request = kernel.send(self._promises.writing(name))

        def ends_it(message: dict[str, dict[str, str]]) -> bool:
            is_reply = message["header"]["msg_type"] == "execute_reply"
            is_gone = message["content"].get("execution_state") in ("restarting", "dead")
            return is_gone or (is_reply and message["parent_header"].get("msg_id") == request)

        try:
            last = kernel.until(ends_it)[-1]["content"]
        except ValueError:  # it has no message, but the connection's end
            raise ConnectionResetError from None
        if last.get("status") == "ok":
            self._promises.files.append(name)
            self.served = began
        elif last.get("execution_state") != "restarting":
            raise ConnectionAbortedError(last)

    def _give_up(self) -> None:
        if self._kernel:
            self._kernel.socket.close()
        kernel_id, self._kernel, self._kernel_id = self._kernel_id, None, None
        if kernel_id:
            try:
                if (response := self.server.request("DELETE", f"api/kernels/{kernel_id}")).status_code >= 500:
                    self._promises.surprises.append(f"{self.name}: shutting the kernel down: {response.text}")
            except requests.Timeout:
                self._promises.hangs.append(f"{self.name}: shutting the kernel down")
            except OSError as error:
                self.last_error = repr(error)


class SdkUser(User):
    """Runs commands and code, saves snapshots and restores them. It keeps its sandbox for as long as that lasts."""

    _box: AsyncSandbox | None = None

    def _step(self) -> None:
        try:
            asyncio.run(asyncio.wait_for(self._act(), PATIENCE))
        except SandboxError as error:
            self.last_error = str(error)
            if error.reason == "internal":
                raise
            if error.reason in ("not_found", "destroyed", "gateway_lost"):
                self._give_up()

    async def _act(self) -> None:
        promises, box, began, name = self._promises, self._box, time.monotonic(), next(self._names)
        action = self._chance.choices(("command", "code", "save", "restore", "destroy"), (8, 3, 3, 1, 1))[0]
        if box is None:
            self._box = await AsyncSandbox.create(workspace=promises.workspace, volumes={VOLUME: self.name})
        elif action in ("command", "code"):
            if action == "code":
                went_through = (await box.run_code(promises.writing(name), timeout="10m")).error is None
            else:
                went_through = await _python(box, promises.writing(name))
            if went_through:
                promises.files.append(name)
                self.served = began
        elif action == "save":
            if await _python(box, _writing("'/sandbox/home/mark'", name)):
                await box.snapshot_save(name)
                promises.snapshots.append(name)
        elif action == "restore" and promises.snapshots:
            await box.snapshot_restore(self._chance.choice(promises.snapshots))
        elif action == "destroy":
            await box.destroy()
            self._box = None

    def _give_up(self) -> None:
        box, self._box = self._box, None
        if box:
            asyncio.run(box.close())


async def _python(box: AsyncSandbox, code: str) -> bool:
    """With a timeout so long that it cannot hide a hang."""
    return (await box.exec(["python3", "-c", code], timeout="10m")).exit_code == 0
