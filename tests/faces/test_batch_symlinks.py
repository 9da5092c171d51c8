"""A program that runs a notebook and then writes files does not follow a guest's symlinks."""

import nbformat
import pytest

pytestmark = pytest.mark.slow

PAPERMILL = "papermill -k sandboxed-python -l python in.ipynb"
RUNNERS = {
    "papermill": f"{PAPERMILL} results/out.ipynb",
    "nbclient": "jupyter execute --kernel_name=sandboxed-python --output=results/out.ipynb in.ipynb",
    "nbconvert": "jupyter nbconvert --to=notebook --execute --ExecutePreprocessor.kernel_name=sandboxed-python "
    "--output-dir=results --output=out in.ipynb",
}
REFUSED = "is a link that sandboxed code may have made"


@pytest.fixture
def canary(world):
    (world.workspace / "results").mkdir()
    (world.home / "elsewhere").mkdir()
    (canary := world.home / "elsewhere/out.ipynb").write_text("CANARY")
    return canary


def run(world, command, *cells, **options):
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), world.workspace / "in.ipynb"
    )
    return world.run(*command.split(), **options)


@pytest.mark.parametrize(
    ("runner", "link"),
    [
        ("papermill", "ln -sf {0} results/out.ipynb"),
        ("nbclient", "rm -r results; ln -s {0.parent} results"),
        ("nbconvert", "ln -sf {0} results/out.ipynb"),
    ],
    ids=RUNNERS,
)
def test_the_output_is_not_written_through_a_link(world, canary, runner, link):
    done = run(world, RUNNERS[runner], "!" + link.format(canary), status=1)
    assert (REFUSED in done.stderr, canary.read_text()) == (True, "CANARY")


def test_papermill_is_guarded_before_it_asks_for_a_kernel_and_follows_the_users_own_link(world, canary):
    (world.workspace / "mine.ipynb").symlink_to(own := canary.with_name("mine.ipynb"))
    (world.home / "shortcut").symlink_to(world.workspace)
    world.guest(f"ln -s {canary} results/out.ipynb")
    done = run(world, f"{PAPERMILL} ../shortcut/results/out.ipynb", "1", status=1)
    assert (REFUSED in done.stderr, canary.read_text()) == (True, "CANARY")

    run(world, f"{PAPERMILL} mine.ipynb", "print(6 * 7)")
    assert nbformat.read(own, 4).cells[0].outputs[0].text == "42\n"


@pytest.mark.parametrize("runner", ["nbclient", "nbconvert"])
def test_a_notebook_behind_a_guests_link_is_not_sent_to_the_next_guest(world, canary, runner):
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("open('ran', 'w').close()")]), canary)
    (world.workspace / "mine.ipynb").symlink_to(canary)
    world.guest(f"ln -s {canary} in.ipynb")
    assert REFUSED in world.run(*RUNNERS[runner].split(), status=1).stderr
    assert not (world.workspace / "ran").exists()
    world.run(*RUNNERS[runner].replace("in.ipynb", "mine.ipynb").split())
    assert (world.workspace / "ran").exists()


@pytest.mark.exhaustive
def test_a_guest_that_keeps_swapping_the_output_never_wins(world, canary):
    swap = f"while :; do ln -sfn {canary} a; mv -T a results/out.ipynb; touch b; mv -T b results/out.ipynb; done"
    for _ in range(5):
        cells = f"import subprocess; subprocess.Popen({swap!r}, shell=True)", *["1"] * 50
        assert REFUSED in run(world, RUNNERS["papermill"], *cells, status=1).stderr
        assert canary.read_text() == "CANARY"
        (world.workspace / "results/out.ipynb").unlink()
