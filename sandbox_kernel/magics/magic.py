"""The magic itself. What it needs to do anything is loaded on first use, since it is on every kernel's start path."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from ..errors import SandboxError

Event = dict[str, Any]
Call = Callable[[str, dict[str, Any], Callable[[Event], None]], Any]

_ABOUT = """\
Options go before a command or code. With %%sandbox, the rest of the cell is that command or code.
{name} and $name stand for Python's variables in the line. A magic returns its reply, as in
`found = %sandbox exec -q ls`, where -q shows nothing. `%sandbox help COMMAND` lists its options."""


def _field(name: str, text: str, kind: str = "flag") -> dict[str, Any]:
    return {"name": name, "kind": kind, "required": False, "choices": (), "help": text}


def _for_a_guest(verb: dict[str, Any]) -> dict[str, Any]:
    """It may destroy a child, which it names as it did to spawn it."""
    if verb["name"] != "destroy":
        return verb
    child = _field("sandbox", "The child's name.", "text")
    return {**verb, "guest": True, "summary": "End a child sandbox.", "positional": ["sandbox"], "fields": [child]}


class SandboxMagic:
    """`call` sends one operation to the gateway, and decides whose rights it has."""

    def __init__(self, call: Call, grammar: Callable[[], list[dict[str, Any]]], is_guest: bool) -> None:
        self._call, self._is_guest = call, is_guest
        self._grammar = functools.cache(lambda: list(map(_for_a_guest, grammar())) if is_guest else grammar())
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
        if "sandbox" in verb["positional"]:  # it may be written as for every other command too
            rest = re.sub(r"(?<!\S)--sandbox[ =]", "", rest)
        request = syntax.read(verb, rest, cell, self._extra(verb))
        if request.pop("help", False):
            return self._run(f"help {' '.join(verb['words'])}", None)
        is_quiet = request.pop("quiet", False)
        if any(field["name"] == "timeout" for field in verb["fields"]):
            request.setdefault("timeout", None)  # the kernel can be interrupted
        live = results.Live(is_quiet)
        reply = self._call(verb["name"], {**request, **({"stream": True} if verb["streams"] else {})}, live)
        if not is_quiet:
            results.show(verb["name"], reply)
        for name, source in (
            (("stdout", "stdout"), ("stderr", "stderr"), ("output", "stdout")) if verb["streams"] else ()
        ):
            if reply.get(name) == "":
                reply[name] = live.kept[source].text()
        if "exit_code" in reply and verb["name"] not in ("bg", "kill"):
            self._shell.user_ns["_exit_code"] = reply["exit_code"]
        return results.Result(reply, self._shell)

    def _extra(self, verb: dict[str, Any]) -> list[dict[str, Any]]:
        about = "One of this sandbox's children." if self._is_guest else "Another of your sandboxes."
        named = [_field("sandbox", about, "text")] * (verb["addressed"] and "sandbox" not in verb["positional"])
        return [*named, _field("quiet", "Show nothing."), _field("help", "Show this.")]

    def _offered(self) -> list[dict[str, Any]]:
        return [verb for verb in self._grammar() if verb["guest"] or not self._is_guest]

    def _help(self, topic: str) -> str:
        from ..views.formatting import format_table
        from . import syntax

        related = [verb for verb in self._offered() if topic in ("", verb["words"][0])]
        if related[1:]:
            return f"{format_table([(syntax.usage(verb), verb['summary']) for verb in related])}\n\n{_ABOUT}"
        verb, _ = syntax.find_verb(self._grammar(), topic)
        typed = (*verb["positional"], verb["text"])
        rows = [
            (
                field["name"].upper() if field["name"] in typed else syntax.option(field),
                "|".join(field["choices"]),
                field["help"],
            )
            for field in (*verb["fields"], *self._extra(verb)[:-1])
        ]
        return f"{syntax.usage(verb)}\n{verb['summary']}\n\n{format_table(rows)}"

    def _complete(self, shell: Any, event: Any) -> list[str] | None:
        """None leaves it to IPython, which completes file names."""
        from . import syntax

        *words, last = event.text_until_cursor.partition("sandbox ")[2].split(" ")
        words = [word for word in words if word and word != "help"]
        found = set()
        for verb in self._offered():
            if verb["words"][: len(words)] == words and verb["words"][len(words) :]:
                found.add(verb["words"][len(words)])
            elif verb["words"] == words[: len(verb["words"])]:
                fields = [f for f in (*verb["fields"], *self._extra(verb)) if f["name"] != verb["text"]]
                found |= {syntax.option(f) for f in fields if last[:1] == "-" and f["name"] not in verb["positional"]}
                found |= {choice for f in fields if syntax.option(f) == words[-1] for choice in f["choices"]}
                first = verb["positional"][:1] if words == verb["words"] else ()
                found |= {choice for f in fields if f["name"] in first for choice in f["choices"]}
        return sorted(word for word in found if word.startswith(last)) or None
