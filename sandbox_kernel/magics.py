"""`%sandbox`, for sandboxed and ordinary kernels alike. It is delivered to the guest with the agent."""

from __future__ import annotations

import binascii
import codecs
import sys
from collections.abc import Callable
from typing import Any

from .errors import SandboxError, suggest
from .text import quoted
from .views import describe, diff, settled

Event = dict[str, Any]
Call = Callable[[str, dict[str, Any], Callable[[Event], None]], Any]

HELP = """\
%sandbox exec COMMAND   run a shell command in the sandbox; interrupt the kernel to stop it
%%sandbox exec          run the rest of the cell as a shell script
%sandbox status         show the sandbox's engine, folder, network and limits
%sandbox diff [PATH…]   in review mode, show the changes that wait for you to apply or discard them
%sandbox net status     show the network's rules; `net log` shows each cell's connections
%sandbox net request RULE [REASON]   ask to be allowed a host
%sandbox net revoke RULE…            give up hosts; `net lock` gives up the whole network, for good
%sandbox secrets list   show which variables stand for secrets, and for which hosts
%sandbox help           show this list

After `exec`, the variable _exit_code holds the command's exit status."""
_REVIEW = ("diff", "apply", "discard")
_NETWORK = ("net", "secrets")


class SandboxMagic:
    """`call` sends one operation to the gateway, and decides whose rights it has."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._variables: dict[str, Any] = {}

    def register(self, shell: Any) -> None:
        from IPython.core.error import UsageError

        def sandbox(line: str, cell: str | None = None) -> None:
            try:
                self._dispatch(line, cell)
            except SandboxError as error:
                raise UsageError(str(error)) from None

        sandbox.__doc__ = HELP
        self._variables = shell.user_ns
        shell.register_magic_function(sandbox, "line_cell")

    def _dispatch(self, line: str, cell: str | None) -> None:
        verb, *rest = line.split(None, 1) or ["help"]
        verb = {"--help": "help", "-h": "help"}.get(verb, verb)
        argument = "\n".join(filter(None, (*rest, cell))).strip()
        plain: dict[str, Callable[[], None]] = {"status": self._status, "help": lambda: print(HELP)}
        if verb == "exec":
            self._exec(argument)
        elif verb in _REVIEW:
            self._review(verb, argument)
        elif verb in _NETWORK:
            from . import net_magics

            print(getattr(net_magics, verb)(lambda name, body: self._call(name, body, print), argument.split()))
        elif verb not in plain:
            raise SandboxError(
                "bad_request",
                f"%sandbox has no command {quoted(verb)}.",
                suggest(verb, ["exec", *_REVIEW, *_NETWORK, *plain]),
            )
        elif argument:
            raise SandboxError("bad_request", f"%sandbox {verb} takes no arguments.", "Run it by itself.")
        else:
            plain[verb]()

    def _status(self) -> None:
        print(describe(self._call("status", {}, lambda event: None)))

    def _review(self, verb: str, argument: str) -> None:
        import shlex

        try:
            paths = shlex.split(argument)
        except ValueError as error:
            raise SandboxError("bad_request", f"The paths cannot be read: {error}.", "Check their quotes.") from None
        reply = self._call(verb, {"paths": paths}, lambda event: None)
        print(diff(reply) if verb == "diff" else settled(reply, verb))

    def _exec(self, command: str) -> None:
        if not command:
            raise SandboxError("bad_request", "%sandbox exec needs a command.", "Try: %sandbox exec ls -la")
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}

        def show(event: Event) -> None:
            if "progress" in event:
                print(event["progress"])
            for name, decoder in decoders.items():
                if name in event:
                    getattr(sys, name).write(decoder.decode(binascii.a2b_base64(event[name])))

        result = self._call("exec", {"command": command, "timeout": None, "stream": True}, show)
        self._variables["_exit_code"] = result["exit_code"]
        if result["exit_code"]:
            print(f"[exit status {result['exit_code']}]")
