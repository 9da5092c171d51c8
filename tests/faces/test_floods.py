"""Output past the limits is cut with a notice, and the kernel goes on."""

import pytest

SEND = """
k = get_ipython().kernel
def send(content): k.session.send(k.iopub_socket, 'display_data', content, parent=k.get_parent())
"""


@pytest.mark.parametrize(
    ("fits", "too_much"),
    [
        ("""b'{"data": {"text/plain": "' + b'[,' * 2_000_000 + b'"}}'""", """b'{"x": "' + b'x' * 70_000_000 + b'"}'"""),
        ("""b'{"x": [' + b'[],' * 1000 + b'[]]}'""", """b'{"x": [' + b'[],' * 2_000_000 + b'[]]}'"""),
    ],
    ids=["bytes", "values"],
)
def test_one_huge_message(world, fits, too_much):
    kernel = world.kernel()
    kernel.ok(SEND)
    assert len(kernel.ok(f"send({fits})").of("display_data")) == 1
    result = kernel.ok(f"send({too_much}); print('after')")
    assert result.of("display_data") == []
    assert result.stdout.startswith("[sandbox] An output of more than 64MiB")
    assert result.stdout.endswith("after\n")


def test_a_flood_is_cut_but_its_error_is_not(world):
    kernel = world.kernel()
    result = kernel.run("for _ in range(200): print('x' * 1_000_000, flush=True)\nraise KeyError('still here')")
    assert 100_000_000 < len(result.stdout) < 140_000_000
    assert result.stdout.count("[sandbox] Output was cut") == 1
    assert [error["ename"] for error in result.of("error")] == ["KeyError"]
    assert len(kernel.ok("print('x' * 1_000_000)").stdout) == 1_000_001
