"""Operations on one sandbox in any order, overlapping and cut short, with boxes that fail.

These invariants must hold whatever happens:

- no layer is lost: the sandbox has the files that it wrote, unless a reset or a restore replaced them as a whole;
- no call and no cell goes unanswered;
- nothing is left running, and nothing is left on disk;
- no code runs before the mounts of its box were checked, and the gateway logs no error.
"""

import asyncio
import contextlib
import itertools
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from sandbox_kernel import SandboxError
from sandbox_kernel.gateway.sandbox.owner import State
from tests.support.fake_engine import FAULTS
from tests.support.fake_gateway import fake_gateway

NAME = "one"
PATIENCE = 600
"""Virtual seconds, which is far more than all the timeouts of the calls that can wait for one another."""
SETTINGS = (
    {},
    {"allow_net": ["example.org"]},
    {"memory": "1GiB"},
    {"memory": "512MiB"},
    {"memory": "not a size"},
)


@dataclass
class Attempt:
    """A call that changes the layer. A write has one file, and a replacement has all the files of the new layer."""

    task: asyncio.Task
    files: frozenset
    began: int
    ended: int | None = None

    @property
    def has_succeeded(self):
        return not self.task.cancelled() and self.task.result()

    @property
    def may_have_happened(self):
        return self.task.cancelled() or self.task.result()


class Scenario:
    """Starts operations on one sandbox without waiting for them, and knows which layers they may lead to."""

    def __init__(self, rig, is_kept):
        self.rig = rig
        self.is_kept = is_kept
        self.calls = []
        self.snapshots = {}
        self._notebook = None
        self._restart = None
        self._cells = []
        self._files = frozenset()
        self._writes = []
        self._replacements = []
        self._clock = itertools.count()
        self.configure({})

    def configure(self, profile):
        self.rig.world.settings.unlink()  # the new file may come within one tick of the file system's clock
        self.rig.world.configure(start_timeout="10s", keep=self.is_kept, **profile)

    def create(self):
        self._notebook = self.rig.notebook(NAME)
        self._restart = None
        return self._begin(self.rig.create(NAME))

    def write(self):
        name = f"file{next(self._clock)}"
        return self._attempt(self._writes, self.rig.run(NAME, f"touch {name}"), {name})

    def reset(self):
        return self._attempt(self._replacements, self.rig.call("reset", NAME), ())

    def restore(self, name):
        work = self.rig.call("snapshot-restore", NAME, name=name, variables=False)
        return self._attempt(self._replacements, work, self.snapshots[name])

    def save(self):
        return self._begin(self.rig.call("snapshot-save", NAME, name=f"unknown{next(self._clock)}"))

    def reconfigure(self, profile):
        self.configure(profile)
        return self._begin(self.rig.call("reconfigure", NAME))

    def restart(self):
        """Start or restart the kernel. Like Jupyter, do only one of those at a time."""
        if not self._restart or self._restart.done():
            self._restart = self._begin(self._notebook.restart())
        return self._restart

    def run_cell(self, code):
        kernel_call = self._notebook.kernel_call
        if self._restart and self._restart.done() and kernel_call and not kernel_call.done():
            self._cells.append((self._notebook.send(code), kernel_call))
            if "call reset" in code:  # its outcome is not followed, which is the same as for a caller who has left
                self._attempt(self._replacements, asyncio.sleep(0), ()).cancel()

    def crash(self):
        for box in self.rig.engine.running:
            box.crash()

    def destroy(self):
        return self._begin(self.rig.call("destroy", NAME))

    async def settle(self):
        """Wait until all is answered, check the invariants, and leave a running sandbox with known files."""
        async with asyncio.timeout(PATIENCE):
            if self.calls:
                await asyncio.wait(self.calls)
            for cell, kernel_call in self._cells:
                while not (cell.is_over.is_set() or kernel_call.done()):
                    await asyncio.sleep(0.5)
            await self._until_owner_rests()
        for call in self.calls:
            if not call.cancelled():
                call.result()
        self.rig.engine.faults.clear()
        self.configure({})
        async with asyncio.timeout(PATIENCE):
            if not self.rig.gateway.find(NAME):
                if not self.is_kept:
                    self._files, self._writes, self._replacements = frozenset(), [], []
                assert await self.create()
            files = frozenset(await self.rig.run(NAME, "ls"))
        self._check_layer(files)
        sandbox = self.rig.gateway.find(NAME)
        own_boxes = [box for box in self.rig.engine.running if box.sandbox == sandbox.identity.id]
        assert (sandbox.state, own_boxes) == (State.RUNNING, [self.rig.box_of(NAME)])
        self._files = files
        self.calls, self._cells, self._writes, self._replacements = [], [], [], []

    async def save_known_snapshot(self):
        await self.settle()
        name = f"known{len(self.snapshots)}"
        await self.rig.call("snapshot-save", NAME, name=name)
        self.snapshots[name] = self._files

    async def _until_owner_rests(self):
        """Wait for the work that goes on after its caller has left."""
        await asyncio.sleep(1)
        while any(
            sandbox.is_ending or sandbox.is_replacement_pending or sandbox.state not in (State.RUNNING, State.STOPPED)
            for sandbox in self.rig.gateway.sandboxes.values()
        ):
            await asyncio.sleep(1)

    def _check_layer(self, files):
        replacements = [each for each in self._replacements if each.may_have_happened]
        origins = [each.files for each in replacements]
        if not any(each.has_succeeded for each in replacements):
            origins.append(self._files)
        assert files.difference(*(write.files for write in self._writes)) in origins
        for write in self._writes:
            is_after_all = all(each.has_succeeded and each.ended < write.began for each in replacements)
            if write.has_succeeded and is_after_all:
                assert write.files <= files

    def _begin(self, work):
        """Start a call. Its task returns whether it succeeded, and raises only if the gateway is at fault."""

        async def call():
            try:
                await inner
            except SandboxError as error:
                assert error.reason not in ("internal", "gateway_lost"), error
                return False
            return True

        inner = asyncio.ensure_future(work)
        task = asyncio.create_task(call())
        task.add_done_callback(lambda _: inner.cancel())
        self.calls.append(task)
        return task

    def _attempt(self, attempts, work, files):
        attempt = Attempt(self._begin(work), frozenset(files), next(self._clock))
        attempt.task.add_done_callback(lambda _: setattr(attempt, "ended", next(self._clock)))
        attempts.append(attempt)
        return attempt.task


TURNS = st.integers(0, 150)
"""Turns of the event loop before the next step. The longest operation takes about that many."""


class AnyOrder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self._exit = contextlib.ExitStack()
        self.rig = None

    @initialize(pool=st.sampled_from([1, 0]), is_kept=st.booleans())
    def begin(self, pool, is_kept):
        self.rig = self._exit.enter_context(fake_gateway(pool))
        self.scenario = Scenario(self.rig, is_kept)
        self.rig.loop.run(self.scenario.settle())
        self._step(self.scenario.write, 0)
        self.rig.loop.run(self.scenario.save_known_snapshot())

    def teardown(self):
        with self._exit:
            if self.rig:
                self.rig.loop.run(self.scenario.settle())

    @rule(turns=TURNS, operation=st.sampled_from(["write", "restart", "reset", "save", "destroy", "crash"]))
    def operate(self, operation, turns):
        self._step(getattr(self.scenario, operation), turns)

    @rule(turns=TURNS, data=st.data())
    def restore(self, data, turns):
        name = data.draw(st.sampled_from(sorted(self.scenario.snapshots)))
        self._step(lambda: self.scenario.restore(name), turns)

    @rule(turns=TURNS, profile=st.sampled_from(SETTINGS))
    def change_settings(self, profile, turns):
        self._step(lambda: self.scenario.reconfigure(profile), turns)

    @rule(turns=TURNS, code=st.sampled_from(["echo", "sleep 3", "fail", "die", "call reset", "call reset\nsleep 1"]))
    def run_cell(self, code, turns):
        self._step(lambda: self.scenario.run_cell(code), turns)

    @rule(turns=TURNS)
    def hang_up(self, turns):
        if waiting := [call for call in self.scenario.calls if not call.done()]:
            self._step(waiting[-1].cancel, turns)

    @rule(fault=st.sampled_from(FAULTS))
    def break_next_box(self, fault):
        self.rig.engine.faults.append(fault)

    @rule(seconds=st.sampled_from([0.3, 3]))
    def wait(self, seconds):
        self.rig.loop.run(asyncio.sleep(seconds))

    @rule(saves=st.booleans())
    def settle(self, saves):
        self.rig.loop.run(self.scenario.save_known_snapshot() if saves else self.scenario.settle())

    @invariant()
    def nothing_is_at_fault(self):
        self.rig.assert_no_faults()

    def _step(self, begin, turns):
        async def step():
            begin()
            await self.rig.loop.after_turns(turns)

        self.rig.loop.run(step())


@pytest.mark.parametrize("examples", [15, pytest.param(100, marks=pytest.mark.slow)])
def test_operations_in_any_order(examples):
    options = settings(
        max_examples=examples,
        stateful_step_count=25,
        derandomize=True,
        database=None,
        phases=[Phase.generate],  # shrinking a failure would take longer than a test may
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(AnyOrder, settings=options)


async def begin_operation(scenario, operation):
    if operation == "create":
        await scenario.destroy()
        await asyncio.sleep(2)  # for a warm box
        return scenario.create()
    if operation == "start again":
        scenario.crash()
        await asyncio.sleep(0.1)
        return scenario.write()
    if operation == "restart":
        return scenario.restart()
    await scenario.restart()
    if operation == "reconfigure":
        return scenario.reconfigure(
            {"memory": "1GiB" if scenario.rig.box_of(NAME).spec.limits.memory != 1 << 30 else "2GiB"}
        )
    return scenario.restore("known0") if operation == "restore" else scenario.reset()


@pytest.mark.slow
@pytest.mark.parametrize("disturbance", ["hang up", "destroy", "crash"])
@pytest.mark.parametrize("operation", ["create", "start again", "restart", "reconfigure", "reset", "restore"])
async def test_an_operation_is_disturbed_at_each_await(rig, operation, disturbance):
    scenario = Scenario(rig, is_kept=True)
    await scenario.settle()
    await scenario.write()
    await scenario.save_known_snapshot()
    for turn in itertools.count():
        await scenario.write()
        call = await begin_operation(scenario, operation)
        await rig.loop.after_turns(turn)
        if call.done():
            break
        {"hang up": call.cancel, "destroy": scenario.destroy, "crash": scenario.crash}[disturbance]()
        await scenario.settle()
        rig.assert_no_faults()
    assert call.result()
    assert turn > 10
