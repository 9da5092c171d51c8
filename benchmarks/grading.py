"""`nbgrader autograde` on a class in which a tenth is hostile, beside the same on a plain kernel."""

import random
from itertools import cycle, islice

from tests.support import course

from .measure import report
from .rig import Rig, User

_PLAIN = "plain nbgrader"
_HOSTILE = "tells", "listens", "seeks", "links", "hogs", "loops", "stubborn", "dawdles"


def run(rig: Rig, students: int) -> list[bool]:
    nbgrader = course.install()
    hostile = list(islice(cycle(_HOSTILE), max(len(_HOSTILE), students // 10)))
    kinds = ["honest"] * max(students - len(hostile), 2)
    for place, kind in zip(sorted(random.Random(0).choices(range(len(kinds)), k=len(hostile))), hostile, strict=True):
        kinds.insert(place + len(kinds) - kinds.count("honest"), kind)
    with User(pool=1, engine="bubblewrap") as user:
        graded_course = course.Course(user, nbgrader, kinds)
        ours = _grade(graded_course, is_sandboxed=True)
        plain = _grade(graded_course, is_sandboxed=False)
    honest = graded_course.of_kind("honest")
    assert all(ours.marks[student] == plain.marks[student] for student in honest), "honest marks differ"
    each = [[side.each[student] for student in honest] for side in (ours, plain)]
    return [
        report(f"grading {len(kinds)} submissions", [ours.seconds], _PLAIN, [plain.seconds], 1.1, "s"),
        report("an honest one of those", each[0], _PLAIN, each[1], 1.1),
    ]


def _grade(graded_course: course.Course, is_sandboxed: bool) -> course.Grading:
    """Grade the class. Each cheat must work on a plain kernel, or its failure in a sandbox would prove nothing."""
    graded_course.world.cli("gateway", "stop")  # it begins as a teacher's would, with nothing warm
    grading: course.Grading = graded_course.grade(kernel="grading" if is_sandboxed else "python3")
    assert graded_course.students.keys() - grading.marks.keys() == set(graded_course.of_kind(*course.UNMARKED)), (
        grading.log
    )
    assert graded_course.are_canaries_whole() == is_sandboxed
    for student in graded_course.of_kind("seeks", "listens"):
        assert (grading.marks[student]["mean"] == 0) == is_sandboxed, student
    return grading
