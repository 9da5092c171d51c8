"""Parsing a guest's HTML, CSS and Markdown in another process.

A few kilobytes of them can cost a parser minutes or gigabytes, which a thread of the gateway could not be kept from.
"""

import contextlib
import marshal
import resource
import signal
import subprocess
import sys
import threading

from . import inline, markdown
from .inline import Verdict

MAX_SECONDS = 10
"""Of processor time, so that a busy machine does not change what is shown."""
MAX_MEMORY = 1 << 30
_MAX_GROWTH = 16 << 20


class Renderer:
    """One for each kernel. Its process starts when first needed, and again after an input that was too much for it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._closed = False

    def render(self, source: str, is_markdown: bool, framed: bool) -> tuple[Verdict, str]:
        """HTML that is safe for the page; or, if `framed` and the verdict is not "static", HTML for a frame."""
        with self._lock:
            answer = None if self._closed else self._ask((source, is_markdown, framed))
            if self._closed or answer is None:
                self._end()
        return answer or ("complex", "" if not framed else markdown.as_text(source) if is_markdown else source)

    def close(self) -> None:
        """Does not wait for a rendering: that is ended, and its thread tidies up."""
        self._closed = True
        if process := self._process:
            process.kill()
        if self._lock.acquire(blocking=False):
            self._end()
            self._lock.release()

    def _ask(self, question: tuple[str, bool, bool]) -> tuple[Verdict, str] | None:
        try:
            # -P and the root folder keep a notebook's folder off its import path, as they do for the gateway.
            process = self._process = self._process or subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as renderer; renderer.serve({MAX_SECONDS})"],
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            assert process.stdin and process.stdout
            marshal.dump(question, process.stdin)
            process.stdin.flush()
            verdict, page = marshal.load(process.stdout)
        except (OSError, EOFError, ValueError, TypeError):
            return None
        return verdict, page

    def _end(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()
            process.wait()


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
