"""The kernels that `run-code` uses: one for Python and one for Deno. Each starts when needed, and ends with its box."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import signal
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import replace

from ...aio import Interrupted, run_until, wait_any, wait_at_most
from ...errors import SandboxError
from ...outputs.bundles import as_dict
from ...planning import KernelCommand, Plan, python_kernel
from ...policy.packages import NPM_PREFIX
from ..box.connection import AgentConnection
from ..box.exits import ExitReason
from ..relay import GuestKernel, Message, Relay
from .process import KernelProcess, exit_reason_of
from .result import ExecutionResult, execute_request

log = logging.getLogger(__name__)

_INTERRUPT_SECONDS = 3
"""How long code has to stop after an interrupt."""

_LOST = "Its variables have gone, and the next call starts another kernel."
_EXITED = ExitReason("exit", "The kernel exited, as the code told it to.")


class CodeKernels:
    """One sandbox's `run-code` kernels. Calls to the same kernel run one at a time."""

    def __init__(
        self,
        resume_env: Callable[[], dict[str, str]],
        take_warm: Callable[[AgentConnection, Plan], Awaitable[KernelProcess | None]],
        on_end: Callable[[ExitReason], None],
    ) -> None:
        """`resume_env` returns the environment for a new Python kernel. `take_warm` returns a warm kernel, if any.

        `on_end` is called for each kernel that ends by itself while its box keeps running.
        """
        self._resume_env = resume_env
        self._take_warm = take_warm
        self._on_end = on_end
        self._kernels: dict[bool, KernelProcess] = {}
        """Keyed by `is_python`, as the next two are."""
        self._unreported_exits: dict[bool, ExitReason] = {}
        """Why a kernel ended while no call was waiting for it. The next call reports that."""
        self._locks: defaultdict[bool, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._slots = itertools.cycle(range(1, 5))  # a kernel that was just killed may still hold its ports

    def has_python(self, connection: AgentConnection) -> bool:
        """Return True if a Python kernel is running in this box."""
        process = self._kernels.get(True)
        return bool(process and process.connection is connection and not process.exited.done())

    async def prepare(self, connection: AgentConnection, plan: Plan, is_python: bool) -> None:
        """Start the kernel ahead of `run`, so that its start does not count against the code's timeout."""
        if not self._locks[is_python].locked():
            async with self._locks[is_python]:
                await self._ensure_kernel(connection, plan, is_python)

    async def run(
        self,
        connection: AgentConnection,
        plan: Plan,
        is_python: bool,
        code: str,
        result: ExecutionResult,
        cancelled: asyncio.Event,
    ) -> None:
        """Run code and collect its outputs in `result`. Return when the kernel is free again.

        If `cancelled` is set, the code is interrupted. A kernel that ignores the interrupt is killed.
        """
        request = execute_request(code)
        marker = f"application/x-end-{secrets.token_hex(4)}"
        marker_request = _deno_marker_request(marker)

        async def on_message(channel: str, message: Message) -> None:
            if message.parent_id not in (request.id, marker_request.id):
                return
            is_reply = message.type == "execute_reply"
            is_own = message.parent_id == request.id
            is_marker_refused = is_reply and not is_own and message.content.get("status") != "ok"
            if is_python:
                result.add(message)
            elif marker in as_dict(message.content.get("data")) or is_marker_refused:
                result.end_outputs()
            elif message.type != "status" and (is_own or not is_reply):
                result.add(message)
                if is_reply:
                    await kernel.send("shell", marker_request)

        try:
            await run_until(self._locks[is_python].acquire(), cancelled.wait())
        except Interrupted:
            return
        try:
            process = await self._ensure_kernel(connection, plan, is_python)
            kernel = process.kernel
            kernel.on_message = on_message
            if earlier := self._unreported_exits.pop(is_python, None):
                result.notices.append(f"This kernel is new, so the earlier variables have gone. {earlier.message}")
            if cancelled.is_set():
                return
            await kernel.send("shell", request)
            has_stopped = await _wait_or_interrupt(kernel, result, cancelled, by_signal=is_python)
            if not has_stopped:
                log.debug("Killing a run-code kernel that ignored an interrupt")
                result.fail("KernelKilled", f"The code did not stop when it was interrupted. {_LOST}")
            if result.exit_reason or not has_stopped:
                del self._kernels[is_python]
                process.close()
        finally:
            self._locks[is_python].release()

    @staticmethod
    async def run_in_notebook(
        relay: Relay, kernel: GuestKernel, code: str, result: ExecutionResult, cancelled: asyncio.Event
    ) -> None:
        """Run code in the notebook's kernel, after the waiting cells.

        That kernel is the user's, so it is never killed.
        """
        request = execute_request(code)
        with relay.running_external(request, result.add):
            await wait_any(result.is_over, kernel.gone, cancelled)
            if relay.is_running(request) or kernel.gone.is_set() or result.is_exiting:
                await _wait_or_interrupt(kernel, result, cancelled, by_signal=True)

    async def _ensure_kernel(self, connection: AgentConnection, plan: Plan, is_python: bool) -> KernelProcess:
        """Return the running kernel, which is started first if there is none."""
        if process := self._kernels.get(is_python):
            if process.connection is connection and not process.exited.done():
                return process
            reason = process.exit_reason or process.connection.exit_reason
            if reason and not reason.was_asked_for:
                self._unreported_exits[is_python] = reason
            del self._kernels[is_python]
        plan = replace(plan, kernel=python_kernel() if is_python else _DENO_KERNEL)
        env = self._resume_env() if is_python else {}
        process = await self._take_warm(connection, plan) if is_python and not env else None
        log.debug("Using a %s %s kernel for run-code", "warm" if process else "new", "Python" if is_python else "Deno")
        if process is None:
            process = await _start(KernelProcess(connection, plan, next(self._slots)), env)
        self._kernels[is_python] = process
        connection.tasks.spawn(self._watch(process))
        if not is_python:
            await process.kernel.send("shell", execute_request(_DENO_REQUIRE))
        return process

    async def _watch(self, process: KernelProcess) -> None:
        with contextlib.closing(process):
            await asyncio.wait([process.exited])
            if process.exit_reason and process.connection.alive:
                self._on_end(process.exit_reason)
            await process.kernel.drain()


async def _wait_or_interrupt(
    kernel: GuestKernel, result: ExecutionResult, cancelled: asyncio.Event, by_signal: bool
) -> bool:
    """Wait for the code to end, and interrupt it if `cancelled` is set. Return False if it still runs after that."""
    await wait_any(result.is_over, kernel.gone, cancelled)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_INTERRUPT_SECONDS):
            while not (result.is_over.is_set() or kernel.gone.is_set()):
                interrupt = Message.make("interrupt_request", {}, {})
                await (kernel.signal(signal.SIGINT) if by_signal else kernel.send("control", interrupt))
                # It is repeated, since an interrupt before the code begins is ignored.
                await wait_at_most(1, wait_any(result.is_over, kernel.gone))
            if result.is_exiting:  # the kernel may still be flushing its files
                await kernel.gone.wait()
    if result.is_exiting:
        result.exit_reason = _EXITED
    elif kernel.gone.is_set() and not result.is_over.is_set():
        result.exit_reason = exit_reason_of(kernel)
    if result.exit_reason and result.error:
        result.notices.append(f"{result.exit_reason} {_LOST}")
    elif result.exit_reason:
        result.fail("KernelDied", f"{result.exit_reason} {_LOST}")
    return result.is_over.is_set() or result.exit_reason is not None


async def _start(process: KernelProcess, env: dict[str, str]) -> KernelProcess:
    with contextlib.ExitStack() as undo:
        undo.callback(process.close)
        try:
            await process.start((), None, env)
        except SandboxError as error:
            if not process.connection.alive:
                raise process.connection.lost() from None
            is_missing = (
                process.plan.kernel.argv == _DENO_KERNEL.argv and (process.exit_reason or _EXITED).cause == "exit"
            )
            hint = "Install Deno in the sandbox: `install pip deno`." if is_missing else error.hint
            raise SandboxError("kernel_failed", f"The kernel did not start. {error.message}", hint) from None
        undo.pop_all()
    return process


_DENO_KERNEL = KernelCommand(
    ["deno", "jupyter", "--kernel", "--conn", "{connection_file}"],
    {"DENO_NO_UPDATE_CHECK": "1", "NO_COLOR": "1"},
    "tcp",
)
# Deno has no `require`. This one looks where Node would, and then among what `install npm` has added.
_DENO_REQUIRE = f"""{{
  const {{ createRequire }} = process.getBuiltinModule("node:module");
  globalThis.require = (name) => {{
    const here = createRequire(Deno.cwd() + "/");
    try {{ here.resolve(name); }} catch {{ return createRequire("{NPM_PREFIX}/")(name); }}
    return here(name);
  }};
}}"""


def _deno_marker_request(marker: str) -> Message:
    """Make a request that displays an empty output whose MIME type is `marker`.

    Deno reports that it is idle while outputs still wait in its queue, and then credits them to the next request. So a
    marker is sent through the same queue, and the outputs have ended when the marker arrives.
    """
    return execute_request(
        f'void await Deno.jupyter.broadcast("display_data", {{data: {{"{marker}": ""}}, metadata: {{}}}})'
    )
