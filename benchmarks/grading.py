"""`nbgrader autograde` on a class in which a tenth is hostile, beside the same on a plain kernel."""

import random
from itertools import cycle, islice

from tests.support import course

from .measure import report
from .rig import Rig, User

_PLAIN = "plain nbgrader"
_HOSTILE = "tells", "listens", "seeks", "links", "hogs", "loops", "stubborn", "dawdles"


def run(rig: Rig, students: int) -> list[bool]:
    nbgrader, hostile = course.install(), list(islice(cycle(_HOSTILE), max(len(_HOSTILE), students // 10)))
    kinds = ["honest"] * max(students - len(hostile), 2)
    for place, kind in zip(sorted(random.Random(0).choices(range(len(kinds)), k=len(hostile))), hostile, strict=True):
        kinds.insert(place + len(kinds) - kinds.count("honest"), kind)
    gradings: dict[str, list[course.Grading]] = {"grading": [], "python3": []}
    with User(pool=1, engine="bubblewrap") as user:
        taught = course.Course(user, nbgrader, kinds)
        for kernel in ("grading", "python3", "python3", "grading"):
            gradings[kernel].append(grading := taught.grade(kernel=kernel))
            _check(taught, grading, is_sandboxed=kernel == "grading")
            user.cli("gateway", "stop")  # each begins as a teacher's would, with nothing warm
    ours, plain, honest = *gradings.values(), taught.of_kind("honest")
    for grading in (*ours, *plain):
        assert all(grading.marks[student] == plain[0].marks[student] for student in honest), "honest marks differ"
    whole = [[grading.seconds for grading in side] for side in (ours, plain)]
    each = [[grading.each[student] for grading in side for student in honest] for side in (ours, plain)]
    return [
        report(f"grading {len(kinds)} submissions", whole[0], _PLAIN, whole[1], 1.1, "s"),
        report("an honest one of those", each[0], _PLAIN, each[1], 1.1),
    ]


def _check(taught: course.Course, grading: course.Grading, is_sandboxed: bool) -> None:
    """On a plain kernel each cheat has to work, or its failure in a sandbox would show nothing."""
    assert taught.students.keys() - grading.marks.keys() == set(taught.of_kind(*course.UNMARKED)), grading.log
    assert taught.are_canaries_whole() == is_sandboxed
    for student in taught.of_kind("seeks", "listens"):
        assert (grading.marks[student]["mean"] == 0) == is_sandboxed, student
