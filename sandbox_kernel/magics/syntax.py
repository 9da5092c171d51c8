"""Reading a magic's line, by the grammar that is made from the table of operations."""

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
_TRUTHS = {"true": True, "false": False}
_PROSE = ("message", "reason")
"""Unlike a command or code, these may be in quotes, with options after them."""
_NOT_MAGICS = re.compile(r"\s*(secrets\s+set|doctor|shell|ssh|code)(?!\S)")
_SHORT = {"-q": "--quiet", "-h": "--help"}


def option(field: dict[str, Any]) -> str:
    return "--for" if field["name"] == "scope" else "--" + str(field["name"]).replace("_", "-")


def find_verb(grammar: Sequence[Verb], line: str) -> tuple[Verb, str]:
    """And the rest of the line. A group's name alone means its `status` or its `list`."""
    if command := _NOT_MAGICS.match(line):
        words = " ".join(command[1].split())
        raise SandboxError("bad_request", f"`{words}` is not a magic.", f"Run `jupyter sandbox {words}` in a terminal.")
    first, rest = [*line.split(None, 1), "", ""][:2]
    group = {" ".join(verb["words"][1:]): verb for verb in grammar if verb["words"][0] == first}
    if not group:
        known = {"help", *(verb["words"][0] for verb in grammar)}
        raise SandboxError("bad_request", f"%sandbox has no command {quoted(first)}.", suggest(first, known))
    if "" in group:
        return group[""], rest
    second, rest = [*rest.split(None, 1), "", ""][:2]
    second = second or next((name for name in ("status", "list") if name in group), "")
    if second not in group:
        raise SandboxError("bad_request", f"%sandbox {first} has no command {quoted(second)}.", suggest(second, group))
    return group[second], rest


def read(verb: Verb, line: str, cell: str | None, extra: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Options come before a command or code, which is then taken just as it is. `extra` are more options."""
    fields = {field["name"]: field for field in (*verb["fields"], *extra)}
    options = {
        option(field): field for name, field in fields.items() if name not in (*verb["positional"], verb["text"])
    }
    values: dict[str, Any] = {}
    places, words, rest = list(verb["positional"]), _WORD.finditer(line), ""
    has_options = True
    for match in words:
        is_complete = all(name in values for name in places if fields[name]["required"])
        if has_options and match[0] == "--":
            has_options = False
        elif has_options and match[0] == "#" and is_complete and not verb["text"] and line[match.end() :].strip():
            break
        elif has_options and re.match(r"--?[a-z]", match[0]):
            _read_option(verb, options, _unquoted(match[0]), words, values)
        elif places:
            _give(fields[places[0]], _unquoted(match[0]), values)
            places = places if fields[places[0]]["kind"] in ("texts", "pairs") else places[1:]
        elif verb["text"] in _PROSE and not rest and match[0][0] in "'\"":
            rest = _unquoted(match[0])
        elif verb["text"] and not rest:
            rest = line[match.start() :].rstrip()
            if verb["text"] in _PROSE and has_options and options.keys() & set(re.split(r"[\s=]", rest)):
                raise mistake(verb, f"an option is inside its {verb['text']}", "Put that in quotes, or last.")
            break
        else:
            raise mistake(verb, f"{quoted(match[0])} is one argument too many")
    if cell and cell.strip() and not verb["text"]:
        raise mistake(verb, "it takes no cell, so write it with one %")
    if rest or cell:
        values[verb["text"]] = "\n".join(filter(None, (rest, cell)))
    missing = [name for name, field in fields.items() if field["required"] and name not in values]
    if missing and not values.get("help"):
        raise mistake(verb, f"it needs {missing[0].upper()}")
    return {name: value for name, value in values.items() if name}


def usage(verb: Verb) -> str:
    fields = {field["name"]: field for field in verb["fields"]}
    typed = [fields[name] for name in (*verb["positional"], verb["text"]) if name]
    names = [field["name"].upper() + "…" * (field["kind"] in ("texts", "pairs")) for field in typed]
    return " ".join(["%sandbox", *verb["words"], *(n if f["required"] else f"[{n}]" for n, f in zip(names, typed))])


def mistake(verb: Verb, why: str, hint: str = "") -> SandboxError:
    name = " ".join(verb["words"])
    return SandboxError(
        "bad_request", f"In %sandbox {name}, {why}.", hint or f"Write {usage(verb)}, or see `%sandbox help {name}`."
    )


def _read_option(
    verb: Verb, options: dict[str, Any], word: str, words: Iterator[re.Match[str]], values: dict[str, Any]
) -> None:
    name, equals, value = _SHORT.get(word, word).partition("=")
    negated = options.get(name.replace("--no-", "--", 1)) if name not in options else None
    if name not in options and not (negated and negated["kind"] == "flag"):
        raise mistake(verb, f"there is no option {quoted(name)}", suggest(name, options))
    field = negated or options[name]
    if field["kind"] == "flag" and not equals:
        values[field["name"]] = not negated
    elif equals or (following := next(words, None)):
        _give(field, value if equals or not following else _unquoted(following[0]), values)
    else:
        raise mistake(verb, f"{name} needs a value")


def _give(field: dict[str, Any], word: str, values: dict[str, Any]) -> None:
    """What is not of the right kind is passed on as it is, so that it gets the error that it does on every face."""
    if field["kind"] == "texts":
        values.setdefault(field["name"], []).append(word)
    elif field["kind"] == "flag":
        values[field["name"]] = _TRUTHS.get(word.lower(), word)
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


def _unquoted(word: str) -> str:
    try:
        return "".join(shlex.split(word))
    except ValueError:
        raise SandboxError(
            "bad_request", f"{quoted(word)} has an open quote.", "Close it, or put \\ before it."
        ) from None
