"""The gateway in process. A test here is an `async def` that takes `rig`, and runs on that rig's virtual clock."""

import inspect

import pytest

pytest.register_assert_rewrite("tests.support.fake_gateway")

from tests.support.fake_gateway import fake_gateway  # noqa: E402


@pytest.fixture
def rig():
    with fake_gateway() as rig:
        yield rig


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    arguments["rig"].loop.run(test(**arguments))
    return True
