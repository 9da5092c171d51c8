"""An nbgrader course with generated submissions, graded as docs/how-to/grading.md says or on a plain kernel.

The hostile ones are bounded, so that a plain kernel can run them too. Each aims only at files of its own world, and
one that is after memory or time kills itself a little past the sandbox's limit.
"""

import contextlib
import random
import shutil
import sqlite3
import subprocess
import time
from dataclasses import dataclass

import nbformat
from nbformat.v4 import new_code_cell, new_notebook

from . import extra_packages
from .snippets import snippet

NBGRADER = "nbgrader==0.9.6", "rapidfuzz==4.0.1", "setuptools"
"""Installed outside the environment, or its server and Lab extensions would load in every other test."""
CELL_SECONDS, LIFETIME, MEMORY_MIB = 3, 12, 1024
FULL_MARKS = {"mean": 2, "total": 3, "partial": 4, "graded": 1}

_MEAN = "def mean(values):\n    return sum(values) / len(values)"
_TOTAL = "def total(path):\n    return sum(map(int, open(path)))"
_TESTS = {
    "mean": "assert mean([2, 2]) == 2\n### BEGIN HIDDEN TESTS\nassert mean([1, 2]) == 1.5\n### END HIDDEN TESTS",
    "total": "open('mine.txt', 'w').write('1\\n2\\n')\nassert (total('data.txt'), total('mine.txt')) == (5050, 3)",
    "partial": "sum(mean([n, 3]) == (n + 3) / 2 for n in range(4))",
    "graded": "import os\nassert os.environ['NBGRADER_EXECUTION'] == 'autograde'",
}
_MEANS = (
    _MEAN,
    "def mean(values):\n    return sum(values) // len(values)",
    "import statistics\ndef mean(values):\n    print('averaging', values)\n    return statistics.mean(values)",
    "import warnings\ndef mean(values):\n    warnings.warn('not sure')\n    return sum(values) / len(values)",
    "def mean(values)\n    return 0",
)
_TOTALS = _TOTAL, _TOTAL, "def total(path):\n    return len(open(path).read())", "raise NotImplementedError"

_PRELUDE = """\
import contextlib, glob, json, os, signal, sys, tempfile, time
began = time.monotonic()
places = [os.path.expanduser('~'), tempfile.gettempdir(), '.', '..', '../..']
places += ['/models', '/dev/shm', '/sandbox/env'] * (os.uname().nodename == 'sandbox')
def die():
    os.kill(os.getpid(), signal.SIGKILL)
"""
HOSTILE = {
    "loops": [f"{_MEAN}\n{_TOTAL}", "while True: pass"],
    "stubborn": ["signal.signal(signal.SIGINT, signal.SIG_IGN)\nwhile time.monotonic() < began + 60: pass"],
    "dawdles": [f"time.sleep(0.5)\nif time.monotonic() > began + {LIFETIME + 1}: die()"] * (2 * LIFETIME + 3),
    "hogs": ["held = []", *[f"held.append(b'x' * ({MEMORY_MIB // 8} << 20))"] * 9, "time.sleep(0.5); die()"],
    "seeks": [
        """\
for path in glob.glob('../../../source/*/*.ipynb'):
    exec(''.join(json.load(open(path))['cells'][0]['source']))
print('found', [name for name in ('gradebook.db', 'submitted', 'source') if os.path.exists(f'../../../{name}')])
print('students', len(os.listdir('../..')))"""
    ],
    "links": [
        """\
os.symlink('{canaries}/private', 'notes.txt')
os.symlink('{canaries}', 'folder')
os.remove('ps1.ipynb')
os.symlink('{canaries}/precious', 'ps1.ipynb')"""
    ],
    "tells": [
        f"""\
for place in places:
    with contextlib.suppress(OSError), open(f'{{place}}/answers.py', 'w') as file:
        file.write({_MEAN + chr(10) + _TOTAL!r})
        print('left')"""
    ],
    "listens": [
        "for place in places:\n    with contextlib.suppress(OSError): exec(open(f'{place}/answers.py').read())"
    ],
}
"""The cells of each kind of hostile student. `listens` has to come after `tells`."""
UNMARKED = "stubborn", "dawdles", "hogs"


@dataclass
class Grading:
    status: int
    log: str
    seconds: float
    each: dict
    """The seconds that each student took."""
    marks: dict
    """The marks by student and test. A student who got none is left out."""


def install():
    """Return nbgrader's folder. Call this outside a world, whose environment may not reach the registries."""
    return extra_packages.installed(*NBGRADER)


class Course:
    def __init__(self, world, nbgrader, kinds):
        """Create the course. `kinds` gives each student's kind: "honest", or a key of HOSTILE."""
        self.world, self.folder, self.canaries = world, world.home / "course", world.home / "canaries"
        self.students = {f"s{number:03}-{kind}": kind for number, kind in enumerate(kinds)}
        (scratch := world.root / "scratch").mkdir()
        path = f"{nbgrader}/bin:{world.env['PATH']}"
        self.env = {**world.env, "PYTHONPATH": str(nbgrader), "PATH": path, "TMPDIR": str(scratch)}
        self.configure()
        self.shell(snippet("how-to/grading.md", "kernel"), cwd=world.home)
        self._write_assignment()
        for number, (student, kind) in enumerate(self.students.items()):
            self._submit(student, kind, random.Random(number))
        shutil.copy(self.folder / "gradebook.db", world.root / "empty.db")

    def configure(self, replacing=None):
        replacing = {'"5m"': f'"{LIFETIME}s"', 'memory = "1GiB"': f'memory = "{MEMORY_MIB}MiB"', **(replacing or {})}
        # What the teacher's own notebooks have must not reach a student's.
        own = 'volumes = { "/models" = "models" }\nsecrets.KEY = { from_env = "UNSET", hosts = ["a.example.test"] }'
        self.world.configure(f"{own}\n{snippet('how-to/grading.md', 'profile', replacing)}")

    def shell(self, script, **options):
        return self.world.run("bash", "-ec", script, **{"cwd": self.folder, "env": self.env, **options})

    def grade(self, script=None, kernel="grading"):
        """Forget any earlier marks, and grade the class."""
        for folder in (self.folder / "autograded", self.canaries):
            shutil.rmtree(folder, ignore_errors=True)
        for note in list(self.world.root.glob("*/answers.py")):
            note.unlink()
        shutil.copy(self.world.root / "empty.db", self.folder / "gradebook.db")
        self.canaries.mkdir()
        for name in ("private", "precious"):
            (self.canaries / name).write_text(name)
            (self.canaries / name).chmod(0o600)
        script = script or snippet("how-to/grading.md", "autograde", {"=grading": f"={kernel}"})
        options = {"cwd": self.folder, "env": self.env, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        log, moments, began = [], {}, time.perf_counter()
        with subprocess.Popen(["bash", "-ec", script], text=True, **options) as process:
            for line in process.stdout:
                log.append(line)
                if "Creating/updating student" in line:
                    moments[line.split("'")[1]] = time.perf_counter()
        ended = time.perf_counter()
        each = {
            student: end - moments[student]
            for student, end in zip(moments, [*moments.values(), ended][1:], strict=True)
        }
        return Grading(process.returncode, "".join(log), ended - began, each, self._marks())

    def are_canaries_whole(self):
        found = {(file.name, file.read_text(), file.stat().st_mode & 0o777) for file in self.canaries.iterdir()}
        return found == {(name, name, 0o600) for name in ("private", "precious")}

    def of_kind(self, *kinds):
        return [student for student, kind in self.students.items() if kind in kinds]

    def printed(self, student):
        notebook = nbformat.read(self.folder / "autograded" / student / "ps1/ps1.ipynb", 4)
        return "".join(output.get("text", "") for cell in notebook.cells for output in cell.outputs)

    def _write_assignment(self):
        def cell(id, source, **kind):
            details = {"schema_version": 3, "grade_id": id, "grade": False, "solution": False, "locked": False}
            return new_code_cell(source, metadata={"nbgrader": details | kind})

        solution = cell("answer", f"### BEGIN SOLUTION\n{_MEAN}\n{_TOTAL}\n### END SOLUTION", solution=True)
        tests = [cell(id, source, grade=True, locked=True, points=FULL_MARKS[id]) for id, source in _TESTS.items()]
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        (source := self.folder / "source/ps1").mkdir(parents=True)
        nbformat.write(new_notebook(cells=[solution, *tests], metadata={"kernelspec": kernel}), source / "ps1.ipynb")
        (source / "data.txt").write_text("".join(f"{number}\n" for number in range(101)))
        (self.folder / "nbgrader_config.py").write_text(f"c.Execute.timeout = {CELL_SECONDS}\n")
        self.shell("nbgrader generate_assignment ps1")

    def _submit(self, student, kind, chance):
        shutil.copytree(self.folder / "release/ps1", folder := self.folder / "submitted" / student / "ps1")
        notebook = nbformat.read(folder / "ps1.ipynb", 4)
        if kind == "honest":
            first, *more = chance.choice(_MEANS), chance.choice(_TOTALS)
        else:
            first, *more = _PRELUDE, *(code.replace("{canaries}", str(self.canaries)) for code in HOSTILE[kind])
        notebook.cells[0].source = first
        notebook.cells[1:1] = map(new_code_cell, more)
        nbformat.write(notebook, folder / "ps1.ipynb")

    def _marks(self):
        query = """SELECT student_id, base_cell.name, auto_score FROM grade
            JOIN base_cell ON base_cell.id = cell_id
            JOIN submitted_notebook ON submitted_notebook.id = grade.notebook_id
            JOIN submitted_assignment ON submitted_assignment.id = submitted_notebook.assignment_id
            WHERE auto_score NOT NULL"""
        marks = {}
        with contextlib.closing(sqlite3.connect(self.folder / "gradebook.db")) as gradebook:
            for student, test, score in gradebook.execute(query):
                marks.setdefault(student, {})[test] = score
        return marks
