"""Runs `sanitizer` in a child process with limits.

A few kilobytes of HTML, CSS or Markdown can cost a parser minutes or gigabytes. A thread could not be stopped.
"""

import contextlib
import logging
import marshal
import subprocess
import sys
import threading
from pathlib import Path

from . import sanitizer
from .sanitizer import Verdict

log = logging.getLogger(__name__)

MAX_SECONDS = 10
"""The limit for one input. It is processor time, so that a busy machine does not change what is shown."""

# Read now and sent to the process, since an upgrade may remove or change the file before the process starts.
_SANITIZER_SOURCE = Path(__file__).with_name("sanitizer.py").read_bytes()
_BOOTSTRAP = "import marshal, sys; exec(marshal.load(sys.stdin.buffer)); serve_sanitizer(%r)"


class Renderer:
    """One kernel's sanitizer process. It starts when first needed, and again after an input that exceeded a limit."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def render(self, source: str, is_markdown: bool, framed: bool) -> tuple[Verdict, str]:
        """Return a verdict, and HTML that is safe for the page. This blocks; call it in a thread.

        If `framed` is set and the verdict is not "static", the HTML is not sanitized, and must go in a frame.
        """
        with self._lock:
            answer = None if self._is_closed else self._ask((source, is_markdown, framed))
            if self._is_closed or answer is None:
                self._stop_process()
        if answer:
            return answer
        if not framed:
            return "complex", ""
        return "complex", sanitizer.preformatted(source) if is_markdown else source

    def close(self) -> None:
        """Kill the process without waiting. If a thread is in `render`, that thread cleans up."""
        self._is_closed = True
        if process := self._process:
            process.kill()
        if self._lock.acquire(blocking=False):
            self._stop_process()
            self._lock.release()

    def _ask(self, request: tuple[str, bool, bool]) -> tuple[Verdict, str] | None:
        """Send one input to the process, and return its answer. Return None if the process fails."""
        is_new = self._process is None
        try:
            process = self._process or _start_process()
            self._process = process
            assert process.stdin and process.stdout
            if is_new:
                marshal.dump(_SANITIZER_SOURCE, process.stdin)
            marshal.dump(request, process.stdin)
            process.stdin.flush()
            verdict, page = marshal.load(process.stdout)
        except (OSError, EOFError, ValueError, TypeError) as error:
            log.debug("The sanitizer's process failed on an input of %d characters: %r", len(request[0]), error)
            return None
        return verdict, page

    def _stop_process(self) -> None:
        process = self._process
        self._process = None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()
            process.wait()


def _start_process() -> subprocess.Popen[bytes]:
    # -P and the root folder keep a notebook's folder off its import path, as they do for the gateway.
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOTSTRAP % MAX_SECONDS],
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
