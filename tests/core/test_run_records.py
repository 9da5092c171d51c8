"""What the gateway records about commands, jobs and kernels, and the cause that it gives for each end."""

import asyncio
import signal

from tests.support.fake_engine import FakeCommand


async def test_history_holds_the_last_hundred(rig, monkeypatch):
    async def exit_as_told(command):
        return int(command._line.split()[-1])

    monkeypatch.setattr(FakeCommand, "main", exit_as_told)
    await rig.create()
    for number in range(105):
        await rig.call("exec", "one", command=f"exit {number}")
    runs = (await rig.call("history", "one")).runs
    assert [(run.command, run.exit_code) for run in runs] == [(f"exit {n}", n) for n in range(5, 105)]
    assert [(run.command, run.by) for run in (await rig.call("history", "one", limit=1)).runs] == [("exit 104", "user")]


async def test_a_kernel_that_ends_between_calls_is_reported_by_the_next(rig):
    await rig.create()
    await rig.call("run-code", "one", code="echo first")
    (kernel,) = (each for each in rig.box_of("one").kernels if each.cells)
    kernel.signal(signal.SIGTERM)
    await asyncio.sleep(1)
    assert len((await rig.call("events", "one", kind=["kernel-ended"])).events) == 1
    assert (await rig.call("run-code", "one", code="echo")).notices == [
        "This kernel is new, so the earlier variables have gone. The kernel was killed by SIGTERM."
    ]
    assert (await rig.call("run-code", "one", code="echo")).notices == []


async def test_what_was_asked_for_is_not_blamed_on_anything_else(rig):
    sleep = ["sleep", "600"]
    await rig.create(memory="300M")
    assert (await rig.call("exec", "one", command=sleep, timeout=0.1)).cause == "timeout"
    assert (await rig.call("run-code", "one", code="sleep 600", timeout=0.3)).cause == "timeout"
    job = await rig.call("bg", "one", command=sleep)
    assert (await rig.call("kill", "one", job=str(job.id), signal="KILL")).cause == "requested"
    job = await rig.call("bg", "one", command=sleep)
    await rig.call("reset", "one")
    job = (await rig.call("logs", "one", job=str(job.id))).job
    assert (job.state, job.cause) == ("lost", "requested")
    assert (await rig.call("exec", "one", command=["echo"])).notices == []
    assert (await rig.call("run-code", "one", code="echo")).notices == []
