"""A pytest plugin that adds the logs of gateways and servers to the report of a failing test.

Whatever starts such a process calls `watching` for its log files. `--show-capture=no` hides them.
"""

import contextlib
import glob
from pathlib import Path

import pytest

MAX_LINES = 300
"""The number of lines shown from the end of each log."""

_watched: list[tuple[Path, tuple[str, ...]]] = []
_last_contents: dict[Path, str] = {}
"""The logs whose watch ended during the current test. Their files are usually gone by the time of the report."""


def read(folder, *patterns):
    """Return the text of each log that matches a pattern, after that of its rotated part, `NAME.1`."""
    names = {name for pattern in patterns for name in glob.glob(pattern, root_dir=folder)}
    paths = [folder / name for name in sorted(names)]
    return {path: _text_of(Path(f"{path}.1")) + _text_of(path) for path in paths}


def _text_of(path):
    try:
        return path.read_text(errors="replace")
    except FileNotFoundError:
        return ""


@contextlib.contextmanager
def watching(folder, *patterns):
    """Show these logs if a test fails while the block is open, or if the test in which it closes fails."""
    _watched.append((folder, patterns))
    try:
        yield
    finally:
        _watched.remove((folder, patterns))
        _last_contents.update(read(folder, *patterns))


def pytest_runtest_logstart():
    _last_contents.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        contents = dict(_last_contents)
        for folder, patterns in _watched:
            contents.update(read(folder, *patterns))
        report.sections += [(f"Captured log of {path}", _tail(text)) for path, text in contents.items() if text]
    return report


def _tail(text):
    lines = text.splitlines()
    if len(lines) > MAX_LINES:
        lines = [f"({len(lines) - MAX_LINES} earlier lines are left out)", *lines[-MAX_LINES:]]
    return "\n".join(lines)
