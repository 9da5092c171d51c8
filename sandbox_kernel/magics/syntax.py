"""Parsing a magic's line. The grammar is plain data, which is made from the table of operations."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import SandboxError, suggest
from ..text import quoted

Verb = dict[str, Any]

_WORD = re.compile(r"""(?:[^\s'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+|\S+""", re.DOTALL)
_NUMBERS = {"integer": int, "number": float}
_BOOLEANS = {"true": True, "false": False}
_REPEATED = ("texts", "pairs")
"""The kinds of field that take any number of words."""
_PROSE = ("message", "reason")
"""Text arguments that, unlike a command or code, may be in quotes with options after them."""
_NOT_MAGICS = re.compile(r"\s*(secrets\s+set|doctor|shell|ssh|code)(?!\S)")
_SHORT = {"-q": "--quiet", "-h": "--help"}


def option(field: dict[str, Any]) -> str:
    """Return the option that sets a field, such as `--dry-run`."""
    return "--for" if field["name"] == "scope" else "--" + str(field["name"]).replace("_", "-")


def find_verb(grammar: Sequence[Verb], line: str) -> tuple[Verb, str]:
    """Return the command that a line begins with, and the rest of the line.

    A group's name alone means its `status` or its `list`. Raise SandboxError if there is no such command.
    """
    if command := _NOT_MAGICS.match(line):
        words = " ".join(command[1].split())
        raise SandboxError("bad_request", f"`{words}` is not a magic.", f"Run `jupyter sandbox {words}` in a terminal.")
    first, rest = _split_first_word(line)
    group = {" ".join(verb["words"][1:]): verb for verb in grammar if verb["words"][0] == first}
    if not group:
        known = {"help", *(verb["words"][0] for verb in grammar)}
        raise SandboxError("bad_request", f"%sandbox has no command {quoted(first)}.", suggest(first, known))
    if "" in group:
        return group[""], rest
    second, rest = _split_first_word(rest)
    second = second or next((name for name in ("status", "list") if name in group), "")
    if second not in group:
        raise SandboxError("bad_request", f"%sandbox {first} has no command {quoted(second)}.", suggest(second, group))
    return group[second], rest


def read(verb: Verb, line: str, cell: str | None, extra: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Parse a command's arguments into a request. `extra` are more options.

    Options come before a shell command or code, which is then taken exactly as it is written.
    """
    fields = {field["name"]: field for field in (*verb["fields"], *extra)}
    options = {
        option(field): field for name, field in fields.items() if name not in (*verb["positional"], verb["text"])
    }
    values: dict[str, Any] = {}
    positionals = list(verb["positional"])
    words = _WORD.finditer(line)
    rest = ""
    has_options = True
    for match in words:
        is_complete = all(name in values for name in positionals if fields[name]["required"])
        if has_options and match[0] == "--":
            has_options = False
        elif has_options and match[0] == "#" and is_complete and not verb["text"] and line[match.end() :].strip():
            break  # the rest is a comment
        elif has_options and re.match(r"--?[a-z]", match[0]):
            _read_option(verb, options, _unquoted(match[0]), words, values)
        elif positionals:
            _store_value(fields[positionals[0]], _unquoted(match[0]), values)
            if fields[positionals[0]]["kind"] not in _REPEATED:
                positionals.pop(0)
        elif verb["text"] in _PROSE and not rest and match[0][0] in "'\"":
            rest = _unquoted(match[0])
        elif verb["text"] and not rest:
            rest = line[match.start() :].rstrip()
            if verb["text"] in _PROSE and has_options and options.keys() & set(re.split(r"[\s=]", rest)):
                raise usage_error(verb, f"an option is inside its {verb['text']}", "Put that in quotes, or last.")
            break
        else:
            raise usage_error(verb, f"{quoted(match[0])} is one argument too many")
    if cell and cell.strip() and not verb["text"]:
        raise usage_error(verb, "it takes no cell, so write it with one %")
    if rest or cell:
        values[verb["text"]] = "\n".join(filter(None, (rest, cell)))
    missing = [name for name, field in fields.items() if field["required"] and name not in values]
    if missing and not values.get("help"):
        raise usage_error(verb, f"it needs {missing[0].upper()}")
    return {name: value for name, value in values.items() if name}


def usage(verb: Verb) -> str:
    """Return a command's usage line, such as `%sandbox ls [PATH]`."""
    fields = {field["name"]: field for field in verb["fields"]}
    words = ["%sandbox", *verb["words"]]
    for name in filter(None, (*verb["positional"], verb["text"])):
        word = f"{name.upper()}…" if fields[name]["kind"] in _REPEATED else name.upper()
        words.append(word if fields[name]["required"] else f"[{word}]")
    return " ".join(words)


def usage_error(verb: Verb, problem: str, hint: str = "") -> SandboxError:
    name = " ".join(verb["words"])
    return SandboxError(
        "bad_request", f"In %sandbox {name}, {problem}.", hint or f"Write {usage(verb)}, or see `%sandbox help {name}`."
    )


def _read_option(
    verb: Verb, options: dict[str, Any], word: str, words: Iterator[re.Match[str]], values: dict[str, Any]
) -> None:
    """Read one option into `values`. Its value, if it needs one, may be the next of `words`."""
    name, equals, value = _SHORT.get(word, word).partition("=")
    negated = options.get(name.replace("--no-", "--", 1)) if name not in options else None
    if name not in options and not (negated and negated["kind"] == "flag"):
        raise usage_error(verb, f"there is no option {quoted(name)}", suggest(name, options))
    field = negated or options[name]
    if field["kind"] == "flag" and not equals:
        values[field["name"]] = not negated
    elif equals:
        _store_value(field, value, values)
    elif following := next(words, None):
        _store_value(field, _unquoted(following[0]), values)
    else:
        raise usage_error(verb, f"{name} needs a value")


def _store_value(field: dict[str, Any], word: str, values: dict[str, Any]) -> None:
    """Convert and store a value. One of the wrong type stays text, and gets the gateway's usual error."""
    if field["kind"] == "texts":
        values.setdefault(field["name"], []).append(word)
    elif field["kind"] == "flag":
        values[field["name"]] = _BOOLEANS.get(word.lower(), word)
    elif field["kind"] == "pairs":
        name, equals, value = word.partition("=")
        if not equals:
            raise SandboxError("bad_request", f"{quoted(word)} has no value.", "Write it as NAME=VALUE.")
        values.setdefault(field["name"], {})[name] = value
    else:
        try:
            values[field["name"]] = _NUMBERS.get(field["kind"], str)(word)
        except ValueError:
            values[field["name"]] = word


def _split_first_word(text: str) -> tuple[str, str]:
    words = [*text.split(None, 1), "", ""]
    return words[0], words[1]


def _unquoted(word: str) -> str:
    try:
        return "".join(shlex.split(word))
    except ValueError:
        raise SandboxError(
            "bad_request", f"{quoted(word)} has an open quote.", "Close it, or put \\ before it."
        ) from None
