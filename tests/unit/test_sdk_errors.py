"""The SDK's errors, with no gateway."""

import asyncio
import pickle

import pytest

from sandbox_kernel import AsyncSandbox, SandboxError
from sandbox_kernel.client import Session
from sandbox_kernel.client.connection import GatewayLost


@pytest.mark.parametrize("error", [GatewayLost(), SandboxError("a", "b", "c")])
def test_an_error_can_leave_a_worker_process(error):
    again = pickle.loads(pickle.dumps(error))
    assert (type(again), again.args, again.to_json()) == (type(error), error.args, error.to_json())


@pytest.mark.parametrize("content", ["\udc80", 5, None])
def test_write_many_refuses_what_write_does(content):
    box = AsyncSandbox(Session(), "id", "name", is_owner=False)
    with pytest.raises(SandboxError) as caught:
        asyncio.run(box.write_many({"a": b"x", "b": content}))
    assert caught.value.reason == "bad_request"
