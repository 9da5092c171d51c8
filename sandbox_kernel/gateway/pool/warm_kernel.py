"""A kernel that has started, and waits for a folder and a notebook. `guest/kernel/warm_kernel.py` is its other half."""

import asyncio
import contextlib
import re
from collections.abc import Sequence

import msgspec

from ...egress.vault import PLACEHOLDER_PREFIX
from ...errors import SandboxError
from ...planning import Plan, python_kernel
from ...policy.settings import Settings
from ...text import printable
from ...wire import records
from ..box.connection import AgentConnection, PrestartMode
from ..kernels.process import KernelProcess
from ..kernels.result import ExecutionResult, execute_request
from ..relay import Message

_CALL_TIMEOUT = 2
_IN_MEMORY_HISTORY = "--HistoryManager.hist_file=:memory:"
"""nbclient passes this. Our history is in memory anyway."""
_LAUNCHER = "ipykernel_launcher"
_LEAST_MEMORY, _LEAST_PROCESSES = 1 << 30, 256


def can_prestart(plan: Plan, arguments: Sequence[str] = ()) -> bool:
    """Only plain ipykernel can. A wrapper, an option or `-m ipykernel` may act on the folder that it starts in."""
    argv, usual = plan.kernel.argv, python_kernel().argv
    if argv[0] != usual[0] or _LAUNCHER not in argv:
        return False
    at = argv.index(_LAUNCHER)
    is_python_plain = re.fullmatch(r"(-X ?\S+ |-[A-Zu]+ )*-m", " ".join(argv[1:at]))
    return bool(is_python_plain) and {*argv[at:], *arguments} <= {*usual, _IN_MEMORY_HISTORY}


def is_affordable(connection: AgentConnection, settings: Settings) -> bool:
    """A mode kernel counts against its box's limits, so tight ones are left to the sandbox's own code."""
    is_roomy = connection.limits.memory >= _LEAST_MEMORY and connection.limits.processes >= _LEAST_PROCESSES
    return is_roomy and not any(quota.name in ("cpu", "memory_hours") for quota in settings.quota)


class _PrepareReport(msgspec.Struct):
    memory: int
    failures: dict[str, str]


class WarmKernel:
    def __init__(self, connection: AgentConnection, plan: Plan, arguments: Sequence[str] = ()) -> None:
        self.memory = 0
        """By its own word."""
        self.notices: list[str] = []
        self._process, self._arguments = KernelProcess(connection, plan), arguments
        self._inputs = _start_inputs(connection, plan, arguments)

    @property
    def is_alive(self) -> bool:
        return self._process.connection.alive and not self._process.exited.done()

    async def start(self, mode: PrestartMode) -> None:
        """Raises SandboxError if it cannot, or may not. Close it then."""
        process, profile = self._process, self._process.plan.settings.profile
        await process.start(self._arguments, None, {}, mode)
        output = await self._call(profile.start_timeout, "prepare", list(profile.preload))
        try:
            report = msgspec.json.decode((output or "").rstrip().rpartition("\n")[2], type=_PrepareReport)
        except (msgspec.DecodeError, RecursionError):
            raise SandboxError("kernel_failed", "A mode kernel did not get ready.", "Check `preload`.") from None
        self.memory = min(max(report.memory, 1), process.connection.limits.memory)
        self.notices = [
            f"`preload` in sandbox.toml names {name}, which cannot be imported ({printable(why, 200)})."
            for name in profile.preload
            if (why := report.failures.get(name))
        ]

    async def is_current(self, connection: AgentConnection, plan: Plan, arguments: Sequence[str]) -> bool:
        return (
            self.fits(connection, plan, arguments)
            and await self._call(_CALL_TIMEOUT, "check", plan.workspace.cwd) is not None
        )

    async def adopt(
        self, connection: AgentConnection, plan: Plan, arguments: Sequence[str], session: str | None
    ) -> KernelProcess | None:
        """With None, or on cancellation, it has been closed."""
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            if (
                not self.fits(connection, plan, arguments)
                or await self._call(_CALL_TIMEOUT, "adopt", plan.workspace.cwd, session) is None
            ):
                return None
            undo.pop_all()
        self._process.plan = plan
        return self._process

    def close(self) -> None:
        self._process.close()

    def fits(self, connection: AgentConnection, plan: Plan, arguments: Sequence[str]) -> bool:
        return (
            connection is self._process.connection
            and self.is_alive
            and _start_inputs(connection, plan, arguments) == self._inputs
        )

    async def _call(self, timeout: float, function: str, *arguments: object) -> str | None:
        """Returns what it printed, or None if it failed."""
        module = f"__import__('{records.PACKAGE}.guest.kernel.warm_kernel', fromlist='*')"
        request, result = execute_request(f"{module}.{function}(*{arguments!a})", silent=True), ExecutionResult()

        async def on_message(channel: str, message: Message) -> None:
            if message.parent.get("msg_id") == request.header["msg_id"]:
                result.add(message)

        kernel = self._process.kernel
        kernel.on_message = on_message
        self._process.exited.add_done_callback(died := lambda _: result.fail("KernelDied", ""))
        try:
            async with asyncio.timeout(timeout):
                await kernel.send("shell", request)
                await result.is_over.wait()
        except TimeoutError:
            return None
        finally:
            self._process.exited.remove_done_callback(died)
        return None if result.error else result.streams["stdout"].text()


def _start_inputs(connection: AgentConnection, plan: Plan, arguments: Sequence[str]) -> object:
    """Placeholders apart, which every kernel brings up to date before each cell."""
    variables = {
        name: value for name, value in connection.variables.items() if not value.startswith(PLACEHOLDER_PREFIX)
    }
    given = [word for word in arguments if word != _IN_MEMORY_HISTORY]
    return plan.kernel, plan.env, plan.path, plan.settings.profile.preload, variables, given
