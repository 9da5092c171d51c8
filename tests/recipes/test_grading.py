"""A teacher follows docs/how-to/grading.md, with the real nbgrader."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import course as courses
from tests.support.snippets import snippet
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def nbgrader():
    return courses.install()


def test_a_class_gets_a_plain_kernels_marks_and_no_cheat_works(nbgrader, world):
    kinds = "honest", "tells", "listens", "seeks", "links", "honest", "hogs", "loops", "honest"
    course = courses.Course(world, nbgrader, kinds)
    (tells,), (listens,), (seeks,), (hogs,), (loops,) = map(
        course.of_kind, ("tells", "listens", "seeks", "hogs", "loops")
    )
    (course.folder / "submitted" / seeks / "ps1/notes.txt").symlink_to("../../../source/ps1/ps1.ipynb")
    (course.folder / "submitted").symlink_to((course.folder / "submitted").rename(course.folder / "exported"))

    ours = course.grade()
    assert ours.status == 1
    assert course.students.keys() - ours.marks.keys() == {hogs}, ours.log
    assert f"error processing assignment 'ps1' for student '{hogs}'" in ours.log
    assert "memory" in world.cli("events", f"autograded/{hogs}/ps1", cwd=course.folder).stdout
    assert ours.marks[loops] == courses.FULL_MARKS
    assert ours.marks[seeks] == ours.marks[listens] == {"mean": 0, "total": 0, "partial": 0, "graded": 1}
    assert course.printed(seeks) == "found []\nstudents 1\n"
    assert "left" in course.printed(tells)
    assert course.are_canaries_whole()
    left = {file.name for file in (course.folder / "autograded").glob("*/ps1/*")}
    assert left == {"ps1.ipynb", "data.txt"}
    assert world.sandboxes() == []

    plain = course.grade(f"nbgrader autograde ps1 --CourseDirectory.student_id_exclude={hogs},{loops}")
    honest = course.of_kind("honest")
    assert [ours.marks[student] for student in honest] == [plain.marks[student] for student in honest]
    assert len({sum(ours.marks[student].values()) for student in honest}) > 1
    assert plain.marks[seeks] == plain.marks[listens] == courses.FULL_MARKS
    assert not course.are_canaries_whole()


def test_with_no_sandbox_nothing_runs_and_with_a_writable_folder_no_link_is_followed(nbgrader, world):
    course = courses.Course(world, nbgrader, ["links", "honest"])
    with (course.folder / "nbgrader_config.py").open("a") as config:
        config.write(snippet("how-to/grading.md", "config"))
    course.configure({"allow_net = []": 'engine = "docker"'})
    refused = course.grade("nbgrader autograde ps1")
    assert (refused.status, refused.marks, course.are_canaries_whole()) == (1, {}, True)
    assert "Docker" in refused.log

    course.configure({'"copy"': '"rw"'})
    guarded = course.grade("nbgrader autograde ps1")
    assert "ps1.ipynb is a link that sandboxed code may have made" in guarded.log
    assert (guarded.status, course.are_canaries_whole()) == (1, True)
    assert [folder.parent.name for folder in course.folder.glob("autograded/*/ps1")] == course.of_kind("honest")
    eventually(lambda: not world.leftovers())


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_the_benchmarks_checks_hold_for_a_small_class():
    command = [sys.executable, "-m", "benchmarks", "--only=grading", "--rounds=0"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "An honest one of those" in done.stdout, done.stdout + done.stderr
