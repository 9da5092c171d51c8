"""The gateway's threads."""

import asyncio
import threading

import pytest

from sandbox_kernel.workers import Workers


def test_there_are_no_more_threads_than_jobs_at_once():
    async def use():
        asyncio.get_running_loop().set_default_executor(Workers(64))
        seen = set()
        for _ in range(500):
            seen.update(await asyncio.gather(*(asyncio.to_thread(threading.get_ident) for _ in range(3))))
        return seen

    assert len(asyncio.run(use())) <= 3


def test_a_job_waits_only_at_the_limit_and_can_then_be_cancelled():
    workers, together, ran = Workers(3), threading.Barrier(4, timeout=30), []
    release = threading.Event()
    busy = [workers.submit(lambda: (together.wait(), release.wait(30))[1]) for _ in range(3)]
    together.wait()
    unwanted, wanted = workers.submit(ran.append, "unwanted"), workers.submit(ran.append, "wanted")
    assert unwanted.cancel()
    release.set()
    assert ([job.result(30) for job in busy], wanted.result(30), ran) == ([True] * 3, None, ["wanted"])


def test_an_error_reaches_the_caller_and_the_thread_goes_on():
    workers = Workers(1)
    with pytest.raises(ValueError, match="invalid literal"):
        workers.submit(int, "x").result(30)
    assert workers.submit(int, "ff", base=16).result(30) == 255
