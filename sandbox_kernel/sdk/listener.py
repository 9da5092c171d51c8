"""Passing a call's output to the caller's callbacks as it comes, and keeping it for the result."""

import codecs
from collections.abc import Callable

from ..api.commands import ExecResult
from ..api.messages import Event
from ..text import BothEnds

OnText = Callable[[str], object]

_MAX_KEPT = 1 << 20


class Listener:
    def __init__(self, stdout: OnText | None, stderr: OnText | None = None) -> None:
        self.is_live = bool(stdout or stderr)
        """Whether to ask for a stream, which leaves the output out of the reply."""
        self._callbacks = {"stdout": stdout, "stderr": stderr}
        self._kept = {name: BothEnds(_MAX_KEPT) for name in self._callbacks}
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in self._callbacks}

    def __call__(self, event: Event) -> None:
        for name, callback in self._callbacks.items():
            if data := getattr(event, name):
                self._kept[name].add(data)
                if callback:
                    callback(self._decoders[name].decode(data))

    @property
    def stdout(self) -> str:
        return self._kept["stdout"].text()

    def complete(self, result: ExecResult) -> ExecResult:
        if self.is_live:
            result.stdout, result.stderr = self.stdout, self._kept["stderr"].text()
        return result
