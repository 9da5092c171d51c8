"""The kernels that `run-code` uses. Each starts when first needed, and ends with its box."""

import asyncio
import contextlib
import itertools
import secrets
import signal
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import replace

from ...aio import Interrupted, run_until, wait_any
from ...errors import SandboxError
from ...outputs.bundles import as_dict
from ...planning import KernelCommand, Plan, python_kernel
from ...policy.packages import NPM_PREFIX
from ..box.connection import AgentConnection
from ..box.exits import ExitReason
from ..relay import GuestKernel, Message, Relay
from .process import KernelProcess, ending_of
from .result import ExecutionResult, execute_request

GRACE = 3
"""How long code has to obey an interrupt."""

_LOST = "Its variables have gone, and the next call starts another kernel."
_EXITED = ExitReason("exit", "The kernel exited, as the code told it to.")


class CodeKernels:
    def __init__(
        self,
        resume: Callable[[], dict[str, str]],
        spare: Callable[[AgentConnection, Plan], Awaitable[KernelProcess | None]],
    ) -> None:
        """`resume` gives the variables for a Python kernel that is about to start, and `spare` one that has."""
        self._resume, self._spare = resume, spare
        self.on_end: Callable[[ExitReason], None] = lambda ending: None
        """Told of each kernel that ends by itself while its box goes on."""
        self._kernels: dict[bool, KernelProcess] = {}
        self._untold: dict[bool, ExitReason] = {}
        """The ends of kernels that no call was waiting for."""
        self._turns: defaultdict[bool, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._slots = itertools.cycle(range(1, 5))  # a kernel that was just killed may still hold its ports

    def has_python(self, link: AgentConnection) -> bool:
        """Say whether a Python kernel is running in this box."""
        launch = self._kernels.get(True)
        return bool(launch and launch.link is link and not launch.exited.done())

    async def prepare(self, link: AgentConnection, plan: Plan, is_python: bool) -> None:
        """So that a kernel's start is not counted against the code's timeout."""
        if not self._turns[is_python].locked():
            async with self._turns[is_python]:
                await self._kernel(link, plan, is_python)

    async def run(
        self,
        link: AgentConnection,
        plan: Plan,
        is_python: bool,
        code: str,
        outcome: ExecutionResult,
        unwanted: asyncio.Event,
    ) -> None:
        """Returns when the kernel is free again."""
        request, fence = execute_request(code), _DenoOutputMarker()
        closing = execute_request(fence.code)

        async def on_message(channel: str, message: Message) -> None:
            parent = message.parent.get("msg_id")
            if parent not in (request.header["msg_id"], closing.header["msg_id"]):
                return
            is_reply, is_own = message.type == "execute_reply", parent == request.header["msg_id"]
            if is_python:
                outcome.add(message)
            elif fence.is_marker(message) or (is_reply and not is_own and message.content.get("status") != "ok"):
                outcome.end_outputs()
            elif message.type != "status" and (is_own or not is_reply):
                outcome.add(message)
                if is_reply:
                    await kernel.send("shell", closing)

        try:
            await run_until(self._turns[is_python].acquire(), unwanted.wait())
        except Interrupted:
            return
        try:
            launch = await self._kernel(link, plan, is_python)
            kernel = launch.kernel
            kernel.on_message = on_message
            if earlier := self._untold.pop(is_python, None):
                outcome.notices.append(f"This kernel is new, so the earlier variables have gone. {earlier.message}")
            if unwanted.is_set():
                return
            await kernel.send("shell", request)
            has_stopped = await _see_through(kernel, outcome, unwanted, by_signal=is_python)
            if not has_stopped:
                outcome.fail("KernelKilled", f"The code did not stop when it was interrupted. {_LOST}")
            if outcome.ending or not has_stopped:
                del self._kernels[is_python]
                launch.close()
        finally:
            self._turns[is_python].release()

    @staticmethod
    async def run_in_notebook(
        relay: Relay, kernel: GuestKernel, code: str, outcome: ExecutionResult, unwanted: asyncio.Event
    ) -> None:
        """In turn with the notebook's cells. That kernel is the user's, so it is never killed."""
        request = execute_request(code)
        with relay.running_aside(request, outcome.add):
            await wait_any(outcome.is_over, kernel.gone, unwanted)
            if relay.is_running(request) or kernel.gone.is_set() or outcome.is_exiting:
                await _see_through(kernel, outcome, unwanted, by_signal=True)

    async def _kernel(self, link: AgentConnection, plan: Plan, is_python: bool) -> KernelProcess:
        """Return the running kernel, which is started first if there is none."""
        if launch := self._kernels.get(is_python):
            if launch.link is link and not launch.exited.done():
                return launch
            if (ending := launch.ending or launch.link.ending) and not ending.was_asked_for:
                self._untold[is_python] = ending
            del self._kernels[is_python]
        kind = python_kernel() if is_python else _DENO_KERNEL
        plan = replace(plan, kernel=kind)
        resumed = self._resume() if is_python else {}
        launch = await self._spare(link, plan) if is_python and not resumed else None
        launch = self._kernels[is_python] = launch or await _start(
            KernelProcess(link, plan, next(self._slots)), resumed
        )
        link.tasks.spawn(self._watch(launch))
        if not is_python:
            await launch.kernel.send("shell", execute_request(_DENO_REQUIRE))
        return launch

    async def _watch(self, launch: KernelProcess) -> None:
        with contextlib.closing(launch):
            await asyncio.wait([launch.exited])
            if launch.ending and launch.link.alive:
                self.on_end(launch.ending)
            await launch.kernel.drain()


async def _see_through(kernel: GuestKernel, outcome: ExecutionResult, unwanted: asyncio.Event, by_signal: bool) -> bool:
    """Wait for the code to end, and interrupt it if it is unwanted. Return False if it goes on even so."""
    await wait_any(outcome.is_over, kernel.gone, unwanted)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(GRACE):
            while not (outcome.is_over.is_set() or kernel.gone.is_set()):
                interrupt = Message.make("interrupt_request", {}, {})
                await (kernel.signal(signal.SIGINT) if by_signal else kernel.send("control", interrupt))
                with contextlib.suppress(TimeoutError):  # one that comes before the code has begun is ignored
                    await asyncio.wait_for(wait_any(outcome.is_over, kernel.gone), 1)
            if outcome.is_exiting:  # it may yet be flushing its files
                await kernel.gone.wait()
    if outcome.is_exiting:
        outcome.ending = _EXITED
    elif kernel.gone.is_set() and not outcome.is_over.is_set():
        outcome.ending = ending_of(kernel)
    if outcome.ending and outcome.error:
        outcome.notices.append(f"{outcome.ending} {_LOST}")
    elif outcome.ending:
        outcome.fail("KernelDied", f"{outcome.ending} {_LOST}")
    return outcome.is_over.is_set() or outcome.ending is not None


async def _start(launch: KernelProcess, env: dict[str, str]) -> KernelProcess:
    with contextlib.ExitStack() as undo:
        undo.callback(launch.close)
        try:
            await launch.start((), None, env)
        except SandboxError as error:
            if not launch.link.alive:
                raise launch.link.lost() from None
            is_missing = launch.plan.kernel.argv == _DENO_KERNEL.argv and (launch.ending or _EXITED).cause == "exit"
            hint = "Install Deno in the sandbox: `install pip deno`." if is_missing else error.hint
            raise SandboxError("kernel_failed", f"The kernel did not start. {error.message}", hint) from None
        undo.pop_all()
    return launch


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


class _DenoOutputMarker:
    """Deno says that it is idle while outputs still wait in its queue, and then credits them to the next request.

    So a marker is sent through the same queue, and the outputs have ended when that arrives.
    """

    def __init__(self) -> None:
        self._type = f"application/x-end-{secrets.token_hex(4)}"
        self.code = (
            f'void await Deno.jupyter.broadcast("display_data", {{data: {{"{self._type}": ""}}, metadata: {{}}}})'
        )

    def is_marker(self, message: Message) -> bool:
        return self._type in as_dict(message.content.get("data"))
