"""Output past the limits is cut with a notice, and the kernel goes on. Costly parsing has a process of its own."""

import pytest

from tests.support.waiting import eventually
from tests.support.world import has_ended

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


@pytest.mark.slow
def test_a_flood_is_cut_but_its_error_is_not(world):
    kernel = world.kernel()
    result = kernel.run("for _ in range(200): print('x' * 1_000_000, flush=True)\nraise KeyError('still here')")
    assert 100_000_000 < len(result.stdout) < 160_000_000
    assert result.stdout.count("[sandbox] Output was cut") == 1
    assert result.stdout.endswith("x\n")
    assert [error["ename"] for error in result.of("error")] == ["KeyError"]
    assert len(kernel.ok("print('x' * 1_000_000)").stdout) == 1_000_001


@pytest.mark.slow
def test_a_huge_error_is_cut_and_its_cell_ends(world):
    kernel = world.kernel()
    (whole,) = kernel.run("raise KeyError('x' * 100_000)").of("error")
    assert len(whole["evalue"]) > 100_000
    # Its text is in the message twice: as the value, and in the traceback.
    result = kernel.run("raise ValueError('begins' + 'x' * 35_000_000)")
    (error,) = result.of("error")
    assert (error["ename"], error["evalue"][:7], len(error["evalue"])) == ("ValueError", "beginsx", 8000)
    assert "raise" in "".join(error["traceback"])
    assert result.stdout.startswith("[sandbox] An output of more than 64MiB or 1,000,000 JSON values was cut.")
    assert (result.reply["status"], result.reply["ename"], result.reply["execution_count"]) == (
        "error",
        "ValueError",
        2,
    )
    assert kernel.ok("print('next')").stdout == "next\n"


@pytest.mark.slow
def test_a_flood_of_tiny_messages_is_bounded_and_an_error_after_it_shows(world):
    kernel = world.kernel()
    kernel.ok(SEND)
    assert len(kernel.ok("for _ in range(500): send({'data': {}})").of("display_data")) == 500
    # Large messages use up most of the allowance first, which saves a hundred thousand small ones.
    result = kernel.run(
        "for _ in range(125): print('x' * (1 << 20), flush=True)\n"
        "for _ in range(20_000): send({'data': {}})\n"
        "raise KeyError('still here')"
    )
    assert 1000 < len(result.of("display_data")) < 10_000
    assert result.stdout.count("[sandbox] Output was cut") == 1
    assert [error["ename"] for error in result.of("error")] == ["KeyError"]


@pytest.mark.slow
def test_outputs_that_come_faster_than_they_are_filtered_are_not_lost(world):
    kernel = world.kernel()
    kernel.ok(SEND)
    result = kernel.run(
        "send({'data': {'text/markdown': '*slow* ' * 30_000}})\n"
        "for _ in range(5000): send({'data': {'text/plain': 'x' * 1000}})\n"
        "raise KeyError('still here')"
    )
    assert (len(result.of("display_data")), len(result.of("error")), result.stdout) == (5001, 1, "")


def renderers(gateway):
    return [child for child in gateway.children() if not has_ended(child) and "sanitizer" in child.cmdline()[-1]]


def rendering(world):
    """A kernel that has shown HTML, and the process that parsed it."""
    kernel = world.kernel()
    (shown,) = kernel.ok("display({'text/html': '<b>bold</b>'}, raw=True)").of("display_data")
    assert "<b>bold</b>" in shown["data"]["text/html"]
    (gateway,) = world.gateways()
    (renderer,) = renderers(gateway)
    return kernel, gateway, renderer


@pytest.mark.slow
def test_the_parsing_process_ends_with_its_sandbox(world):
    world.cli("create", "keeps-the-gateway")
    kernel, gateway, renderer = rendering(world)
    kernel.close()
    eventually(lambda: not renderer.is_running())
    assert not has_ended(gateway)


@pytest.mark.slow
def test_the_parsing_process_ends_with_a_killed_gateway(world):
    _, gateway, renderer = rendering(world)
    gateway.kill()
    eventually(lambda: has_ended(renderer))


@pytest.mark.slow
def test_the_parsing_processes_import_nothing_from_a_workspace(world):
    kernel = world.kernel()
    for name in ("nh3", "markdown_it", "vl_convert"):
        (world.workspace / f"{name}.py").write_text(f"open('{world.workspace}/imported', 'w')")
    result = kernel.ok(
        "display({'text/markdown': '**bold**'}, {'text/html': '<script>// /vega-embed@6</script>'}, raw=True)"
    )
    text, chart = (shown["data"]["text/html"] for shown in result.of("display_data"))
    assert ("<strong>bold</strong>" in text, len(chart) > 500_000) == (True, True)
    assert not (world.workspace / "imported").exists()
    world.run("python", "-c", "import nh3")
    assert (world.workspace / "imported").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("no_forks")  # a fork's resident memory also grows as it first runs shared code
def test_the_gateway_gives_back_the_memory_of_a_large_output(world):
    kernel = world.kernel()
    kernel.ok("display({'text/plain': 'x'}, raw=True)")
    (gateway,) = world.gateways()
    before, size = gateway.memory_info().rss, 15 << 20
    (shown,) = kernel.ok(f"display({{'text/plain': 'x' * {size}}}, raw=True)").of("display_data")
    assert len(str(shown)) > size
    eventually(lambda: gateway.memory_info().rss < before + size, 60)
