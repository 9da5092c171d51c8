"""Parsing a guest's HTML, CSS and Markdown in another process.

A few kilobytes of them can cost a parser minutes or gigabytes, which a thread of the gateway could not be kept from.
"""

import contextlib
import marshal
import subprocess
import sys
import threading
from pathlib import Path

from . import sanitizer
from .sanitizer import Verdict

MAX_SECONDS = 10
"""Of processor time, so that a busy machine does not change what is shown."""

# Read now and sent to the process, since an upgrade may have removed or changed the files by when it starts.
_SANITIZER_SOURCE = Path(__file__).with_name("sanitizer.py").read_bytes()
_BOOTSTRAP = "import marshal, sys; exec(marshal.load(sys.stdin.buffer)); serve_sanitizer(%r)"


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
        return answer or (
            "complex",
            "" if not framed else sanitizer.preformatted(source) if is_markdown else source,
        )

    def close(self) -> None:
        """Does not wait for a rendering: that is ended, and its thread tidies up."""
        self._closed = True
        if process := self._process:
            process.kill()
        if self._lock.acquire(blocking=False):
            self._end()
            self._lock.release()

    def _ask(self, question: tuple[str, bool, bool]) -> tuple[Verdict, str] | None:
        is_new = self._process is None
        try:
            # -P and the root folder keep a notebook's folder off its import path, as they do for the gateway.
            process = self._process = self._process or subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP % MAX_SECONDS],
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            assert process.stdin and process.stdout
            if is_new:
                marshal.dump(_SANITIZER_SOURCE, process.stdin)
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
