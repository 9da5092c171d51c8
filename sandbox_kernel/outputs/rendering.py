"""What the renderer's process runs."""

import contextlib
import marshal
import resource
import signal
import sys

from . import inline, markdown
from .inline import Verdict

MAX_MEMORY = 1 << 30
_MAX_GROWTH = 16 << 20


def serve(seconds: float) -> None:
    """Ends when its input does, and at any limit."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # it has a lower limit already
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    while True:
        question = marshal.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        marshal.dump(_render(*question), sys.stdout.buffer)
        sys.stdout.buffer.flush()


def _render(source: str, is_markdown: bool, framed: bool) -> tuple[Verdict, str]:
    page = markdown.to_html(source) if is_markdown else source
    verdict = inline.judge(page)
    if verdict == "static" or not framed:
        page = "" if verdict == "complex" else inline.sanitise(page, links=framed)
    if len(page) > len(source) + _MAX_GROWTH:
        raise MemoryError
    return verdict, page
