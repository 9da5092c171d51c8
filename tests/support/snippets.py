"""The fenced blocks of the manual, so that tests run what readers copy.

A block's handle is a comment on the line before it, which readers do not see:

    <!-- snippet: ceiling -->
"""

import ast
import functools
import re
import textwrap
from pathlib import Path

_CHECKOUT = Path(__file__).parents[2]
DOCS = _CHECKOUT / "docs"
_BLOCK = re.compile(
    r"^(?: *<!-- snippet: (?P<handle>[\w.-]+) -->\n+)?(?P<fence> *```+)[^\n]*\n(?P<text>.*?)^(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)


def pages():
    """Return every page's path, relative to docs/."""
    return ["../README.md", *sorted(str(path.relative_to(DOCS)) for path in DOCS.rglob("*.md"))]


def prose(page):
    """Return a page's text without its blocks."""
    return _BLOCK.sub("", (DOCS / page).read_text())


def blocks(page):
    """Return a page's blocks by handle, or by line for a block with no handle."""
    source, found = (DOCS / page).read_text(), {}
    for match in _BLOCK.finditer(source):
        handle = match["handle"] or "line " + str(source.count("\n", 0, match.start()) + 1)
        assert handle not in found, f"{page} has two blocks called {handle}"
        found[handle] = textwrap.dedent(match["text"])
    return found


def snippet(page, handle, replacing=None):
    """Return a block's text. `replacing` maps what a reader would change, such as a host, to the test's own."""
    text = blocks(page)[handle]
    for theirs, ours in (replacing or {}).items():
        assert theirs in text, f"{handle} in {page} no longer has {theirs}"
        text = text.replace(theirs, str(ours))
    return text


def unused(page, tests=_CHECKOUT / "tests"):
    """Return the blocks for which no test calls `snippet` with the page and the handle written out.

    It reads the tests' source, so the answer is the same whichever of them run, and in whichever process.
    """
    return [handle for handle in blocks(page) if (page, handle) not in _used(tests)]


@functools.cache
def _used(tests):
    used = set()
    for file in tests.rglob("*.py"):
        if "snippet(" not in (source := file.read_text()):
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "snippet":
                used.add(tuple(getattr(argument, "value", None) for argument in node.args[:2]))
    return used
