"""A warm kernel, which has started and waits for a notebook. Its other half is `guest/kernel/warm_kernel.py`."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Sequence

import msgspec

from ...errors import SandboxError
from ...planning import Plan, python_kernel
from ...policy.secrets import PLACEHOLDER_PREFIX
from ...policy.settings import Settings
from ...text import printable
from ...wire import records
from ..box.connection import AgentConnection, PrestartMode
from ..kernels.process import KernelProcess
from ..kernels.result import ExecutionResult, execute_request
from ..relay import Message

log = logging.getLogger(__name__)

_CALL_TIMEOUT = 2
"""Seconds for a warm kernel to answer `check` or `adopt`. After that, a new kernel is started instead."""
_IN_MEMORY_HISTORY = "--HistoryManager.hist_file=:memory:"
"""An option that nbclient passes. It makes no difference, since a sandbox's history is in memory anyway."""
_LAUNCHER = "ipykernel_launcher"
_LEAST_MEMORY = 1 << 30
_LEAST_PROCESSES = 256


def can_prestart(plan: Plan, arguments: Sequence[str] = ()) -> bool:
    """Return True if a plan's kernel is plain ipykernel, which can start before its folder is known.

    A wrapper, an option or `-m ipykernel` may act on the folder that the kernel starts in.
    """
    argv = plan.kernel.argv
    usual = python_kernel().argv
    if argv[0] != usual[0] or _LAUNCHER not in argv:
        return False
    at = argv.index(_LAUNCHER)
    is_python_plain = re.fullmatch(r"(-X ?\S+ |-[A-Zu]+ )*-m", " ".join(argv[1:at]))
    return bool(is_python_plain) and {*argv[at:], *arguments} <= {*usual, _IN_MEMORY_HISTORY}


def is_affordable(connection: AgentConnection, settings: Settings) -> bool:
    """Return True if a box can spare the resources for a warm kernel, which counts against its limits and quotas."""
    is_roomy = connection.limits.memory >= _LEAST_MEMORY and connection.limits.processes >= _LEAST_PROCESSES
    return is_roomy and not any(quota.name in ("cpu", "memory_hours") for quota in settings.quota)


class _PrepareReport(msgspec.Struct):
    memory: int
    failures: dict[str, str]


class WarmKernel:
    """One kernel that starts early. Call `start`, and then either `adopt` or `close`."""

    def __init__(self, connection: AgentConnection, plan: Plan, arguments: Sequence[str] = ()) -> None:
        self.memory = 0
        """The bytes that the kernel says it uses, or 0 until it is ready."""
        self.notices: list[str] = []
        self._process = KernelProcess(connection, plan)
        self._arguments = arguments
        self._inputs = _start_inputs(connection, plan, arguments)

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive

    async def start(self, mode: PrestartMode) -> None:
        """Start the kernel and import the `preload` modules. On a SandboxError, the caller must still close it."""
        process = self._process
        profile = process.plan.settings.profile
        await process.start(self._arguments, None, {}, mode)
        output = await self._call(profile.start_timeout, "prepare", list(profile.preload))
        try:
            report = msgspec.json.decode((output or "").rstrip().rpartition("\n")[2], type=_PrepareReport)
        except (msgspec.DecodeError, RecursionError):
            raise SandboxError("kernel_failed", "A warm kernel did not become ready.", "Check `preload`.") from None
        self.memory = min(max(report.memory, 1), process.connection.limits.memory)
        self.notices = [
            f"`preload` in sandbox.toml names {name}, which cannot be imported ({printable(why, 200)})."
            for name in profile.preload
            if (why := report.failures.get(name))
        ]

    async def is_current(self, connection: AgentConnection, plan: Plan, arguments: Sequence[str]) -> bool:
        """Ask the kernel whether it is still the same as one that would start now."""
        return (
            self.fits(connection, plan, arguments)
            and await self._call(_CALL_TIMEOUT, "check", plan.workspace.cwd) is not None
        )

    async def adopt(
        self, connection: AgentConnection, plan: Plan, arguments: Sequence[str], session: str | None
    ) -> KernelProcess | None:
        """Move the kernel into the plan's folder, and hand it over.

        If it differs from a new kernel, close it and return None. A cancellation closes it too.
        """
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            if not self.fits(connection, plan, arguments):
                log.debug("The warm kernel has ended, or was started with other settings")
                return None
            if await self._call(_CALL_TIMEOUT, "adopt", plan.workspace.cwd, session) is None:
                return None
            undo.pop_all()
        self._process.plan = plan
        return self._process

    def close(self) -> None:
        self._process.close()

    def fits(self, connection: AgentConnection, plan: Plan, arguments: Sequence[str]) -> bool:
        """Return True if the kernel is alive in this box, and was started as this plan would start one."""
        return (
            connection is self._process.connection
            and self.is_alive
            and _start_inputs(connection, plan, arguments) == self._inputs
        )

    async def _call(self, timeout: float, function: str, *arguments: object) -> str | None:
        """Call a function of the guest's half. Return what it printed, or None if it failed or took too long."""
        module = f"__import__('{records.PACKAGE}.guest.kernel.warm_kernel', fromlist='*')"
        request = execute_request(f"{module}.{function}(*{arguments!a})", silent=True)
        result = ExecutionResult()

        async def on_message(channel: str, message: Message) -> None:
            if message.parent_id == request.id:
                result.add(message)

        def on_exit(_: object) -> None:
            result.fail("KernelDied", "")

        kernel = self._process.kernel
        kernel.on_message = on_message
        self._process.exited.add_done_callback(on_exit)
        try:
            async with asyncio.timeout(timeout):
                await kernel.send("shell", request)
                await result.is_over.wait()
        except TimeoutError:
            log.debug("The warm kernel did not answer `%s` within %g s", function, timeout)
            return None
        finally:
            self._process.exited.remove_done_callback(on_exit)
        if result.error:
            log.debug("The warm kernel failed `%s`: %.300r", function, result.error.value)
            return None
        return result.streams["stdout"].text()


def _start_inputs(connection: AgentConnection, plan: Plan, arguments: Sequence[str]) -> object:
    """Return all that a kernel's start depends on, except placeholders, which a kernel updates before each cell."""
    variables = {
        name: value for name, value in connection.variables.items() if not value.startswith(PLACEHOLDER_PREFIX)
    }
    given = [word for word in arguments if word != _IN_MEMORY_HISTORY]
    return plan.kernel, plan.env, plan.path, plan.settings.profile.preload, variables, given
