"""The `%sandbox` magic, for sandboxed and ordinary kernels alike. This package is delivered to the guest.

Every kernel imports this module at its start, so the parser and the views are imported on first use.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from ..errors import SandboxError

Event = dict[str, Any]
Call = Callable[[str, dict[str, Any], Callable[[Event], None]], Any]

_HELP_FOOTER = """\
Options go before a command or code. With %%sandbox, the rest of the cell is that command or code.
{name} and $name stand for Python's variables in the line. A magic returns its reply, as in
`found = %sandbox exec -q ls`, where -q shows nothing. `%sandbox help COMMAND` lists its options."""


def _field(name: str, text: str, kind: str = "flag") -> dict[str, Any]:
    return {"name": name, "kind": kind, "required": False, "choices": (), "help": text}


def _adapt_for_guest(verb: dict[str, Any]) -> dict[str, Any]:
    """Turn `destroy` into a command that takes a child's name, since a guest may destroy only its children."""
    if verb["name"] != "destroy":
        return verb
    child = _field("sandbox", "The child's name.", "text")
    return {**verb, "guest": True, "summary": "End a child sandbox.", "positional": ["sandbox"], "fields": [child]}


class SandboxMagic:
    """`%sandbox`, with its help and its completion."""

    def __init__(self, call: Call, grammar: Callable[[], list[dict[str, Any]]], is_guest: bool) -> None:
        """Set up the magic. `call` sends one operation to the gateway, and so decides whose rights it has.

        `grammar` returns the table of commands, and is called once, on first use.
        """
        self._call = call
        self._is_guest = is_guest
        self._grammar = functools.cache(lambda: list(map(_adapt_for_guest, grammar())) if is_guest else grammar())
        self._shell: Any = None

    def register(self, shell: Any) -> None:
        from IPython.core.error import UsageError

        def sandbox(line: str, cell: str | None = None) -> object:
            """Use the sandbox: run commands, handle files, see the network. `%sandbox help` lists it all."""
            try:
                return self._run(line.strip(), cell)
            except SandboxError as error:
                raise UsageError(str(error)) from None

        self._shell = shell
        shell.register_magic_function(sandbox, "line_cell")
        shell.set_hook("complete_command", self._complete, re_key=r"(.*= *)?%%?sandbox ")

    def _run(self, line: str, cell: str | None) -> object:
        from . import results, syntax

        first, _, topic = line.partition(" ")
        if first in ("", "help", "--help", "-h"):
            print(self._help(topic.strip()))
            return None
        verb, rest = syntax.find_verb(self._grammar(), line)
        if "sandbox" in verb["positional"]:  # accept `--sandbox NAME` here too, as other commands do
            rest = re.sub(r"(?<!\S)--sandbox[ =]", "", rest)
        request = syntax.read(verb, rest, cell, self._extra_options(verb))
        if request.pop("help", False):
            return self._run(f"help {' '.join(verb['words'])}", None)
        is_quiet = request.pop("quiet", False)
        if any(field["name"] == "timeout" for field in verb["fields"]):
            request.setdefault("timeout", None)  # no limit is needed, since the user can interrupt the kernel
        if verb["streams"]:
            request["stream"] = True
        events = results.EventDisplay(is_quiet)
        reply = self._call(verb["name"], request, events)
        if not is_quiet:
            results.show(verb["name"], reply)
        if verb["streams"]:  # streamed output is not in the reply, but belongs in the result
            for name, stream in (("stdout", "stdout"), ("stderr", "stderr"), ("output", "stdout")):
                if reply.get(name) == "":
                    reply[name] = events.output[stream].text()
        if "exit_code" in reply and verb["name"] not in ("bg", "kill"):
            self._shell.user_ns["_exit_code"] = reply["exit_code"]
        return results.Result(reply, self._shell)

    def _extra_options(self, verb: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the options that the magic adds to a command's own. `help` comes last."""
        options = [_field("quiet", "Show nothing."), _field("help", "Show this.")]
        if verb["addressed"] and "sandbox" not in verb["positional"]:
            text = "One of this sandbox's children." if self._is_guest else "Another of your sandboxes."
            options.insert(0, _field("sandbox", text, "text"))
        return options

    def _available_verbs(self) -> list[dict[str, Any]]:
        return [verb for verb in self._grammar() if verb["guest"] or not self._is_guest]

    def _help(self, topic: str) -> str:
        """Return the list of commands, of one group's commands, or of one command's options."""
        from ..views.formatting import format_table
        from . import syntax

        related = [verb for verb in self._available_verbs() if topic in ("", verb["words"][0])]
        if len(related) > 1:
            return f"{format_table([(syntax.usage(verb), verb['summary']) for verb in related])}\n\n{_HELP_FOOTER}"
        verb, _ = syntax.find_verb(self._grammar(), topic)
        arguments = (*verb["positional"], verb["text"])
        rows = [
            (
                field["name"].upper() if field["name"] in arguments else syntax.option(field),
                "|".join(field["choices"]),
                field["help"],
            )
            for field in (*verb["fields"], *self._extra_options(verb)[:-1])
        ]
        return f"{syntax.usage(verb)}\n{verb['summary']}\n\n{format_table(rows)}"

    def _complete(self, shell: Any, event: Any) -> list[str] | None:
        """Complete a command, an option or a choice. Return None to let IPython complete a file name."""
        from . import syntax

        *words, last = event.text_until_cursor.partition("sandbox ")[2].split(" ")
        words = [word for word in words if word and word != "help"]
        candidates = set()
        for verb in self._available_verbs():
            if verb["words"][: len(words)] == words and len(verb["words"]) > len(words):
                candidates.add(verb["words"][len(words)])
            elif verb["words"] == words[: len(verb["words"])]:
                for field in (*verb["fields"], *self._extra_options(verb)):
                    if field["name"] == verb["text"]:
                        continue
                    if last.startswith("-") and field["name"] not in verb["positional"]:
                        candidates.add(syntax.option(field))
                    is_first_argument = words == verb["words"] and field["name"] in verb["positional"][:1]
                    if is_first_argument or syntax.option(field) == words[-1]:
                        candidates.update(field["choices"])
        return sorted(word for word in candidates if word.startswith(last)) or None
