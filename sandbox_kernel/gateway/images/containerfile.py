"""A parser for Containerfiles, with as much of the syntax as is needed to run the RUN steps in a sandbox.

Its functions raise ValueError with a message for the user.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ...errors import suggest
from ...text import quoted

MAX_BYTES = 256 << 10
MAX_INSTRUCTIONS = 250
MAX_LINE = 60_000

_WORDS = "FROM RUN ARG COPY ADD ENV LABEL WORKDIR USER CMD ENTRYPOINT EXPOSE VOLUME SHELL STOPSIGNAL HEALTHCHECK"
_KNOWN = (*_WORDS.split(), "MAINTAINER")
_OPTIONS = {"FROM": (), "RUN": (), "COPY": ("from", "chown"), "ADD": ("chown",)}
_QUOTED = r"""'[^']*+'|"(?:[^"\\]|\\.)*+\""""
_VARIABLE = r"\$(?P<bare>\w+)|\$\{(?P<name>\w+)(?:(?P<how>:?[-+])(?P<other>(?:[^{}]|\{\w+\})*+))?\}"


@dataclass(frozen=True)
class Instruction:
    """One instruction, with its continuation lines joined."""

    line: int
    word: str
    """The keyword, in uppercase."""
    rest: str
    """The text after the keyword and its options."""
    options: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return " ".join([self.word, *(f"--{name}={value}" for name, value in self.options.items()), self.rest])


@dataclass(frozen=True)
class Stage:
    """A FROM instruction and the steps that follow it."""

    start: Instruction
    base: str
    name: str | None
    steps: list[Instruction]


@dataclass(frozen=True)
class Recipe:
    """A parsed Containerfile."""

    arguments: list[Instruction]
    """The ARG instructions before the first FROM."""
    stages: list[Stage]


def parse(text: str, target: str | None = None) -> Recipe:
    """Parse a Containerfile. With `target`, drop the stages after the one with that name."""
    recipe = Recipe([], [])
    for count, (number, line) in enumerate(_lines(text), 1):
        if count > MAX_INSTRUCTIONS:
            raise ValueError(f"it has more than {MAX_INSTRUCTIONS} instructions")
        try:
            _add(recipe, _instruction(number, line))
        except ValueError as error:
            raise ValueError(f"in line {number}, {error}") from None
    if not recipe.stages:
        raise ValueError("it has no FROM")
    if target is not None:
        names = [stage.name for stage in recipe.stages]
        if target.lower() not in names:
            known = suggest(target, filter(None, names)) if any(names) else "Name one with FROM … AS NAME."
            raise ValueError(f"it has no stage {quoted(target)}. {known}")
        del recipe.stages[names.index(target.lower()) + 1 :]
    return recipe


def declared(instruction: Instruction) -> list[tuple[str, str | None]]:
    """List the names that an ARG declares, each with its default before expansion, or None."""
    words = re.findall(rf"(?:{_QUOTED}|\\.|\S)++", instruction.rest)
    found = [(name, value if sign else None) for name, sign, value in (word.partition("=") for word in words)]
    for name, _ in found:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError(f"{quoted(name)} is not the name of a variable")
    return found


def expand(word: str, values: Mapping[str, str], in_quotes: bool = False) -> str:
    """Remove a word's quotes and escapes, and fill in its variables."""

    def piece(found: re.Match[str]) -> str:
        text = found[0]
        if text[0] == "\\":
            return text[1:]
        if text[0] == "'":
            return text[1:-1]
        if text[0] == '"':
            return expand(text[1:-1], values, in_quotes=True)
        if text == "${":
            raise ValueError(f"{quoted(word)} has a form of ${{…}} other than ${{NAME}}, ${{NAME:-…}} and ${{NAME:+…}}")
        name = found["bare"] or found["name"]
        operator = found["how"] or ""
        is_set = bool(values.get(name)) if ":" in operator else name in values
        if operator and is_set == operator.endswith("+"):
            return expand(found["other"], values, in_quotes)
        return "" if operator.endswith("+") else values.get(name, "")

    pieces = rf'\\[$"\\]|{_VARIABLE}' if in_quotes else rf"\\.|{_QUOTED}|{_VARIABLE}"
    size = 0
    parts = []
    for found in re.finditer(rf"(?P<special>{pieces}|\$\{{)|.", word, re.ASCII):
        parts.append(piece(found) if found["special"] else found[0])
        size += len(parts[-1])
        if size > MAX_LINE:
            raise ValueError(f"a value is longer than {MAX_LINE:,} characters")
    return "".join(parts)


def command(instruction: Instruction, shell: list[str] | None) -> list[str]:
    """Return the words of a RUN instruction, in either its JSON form or its shell form."""
    try:
        words = json.loads(instruction.rest)
    except (ValueError, RecursionError):
        words = None
    if isinstance(words, list) and words and all(isinstance(word, str) for word in words):
        return words
    return [*(shell or ["/bin/sh", "-c"]), instruction.rest]


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each instruction with the number of its first line. Comments go, and continuation lines are joined."""
    if "\0" in text:
        raise ValueError("it has a NUL character")
    if re.match(r"(?i)(#\s*\w+\s*=.*\n)?#\s*escape\s*=\s*`", text):
        raise ValueError("it sets `escape`, which is only for Windows")
    first = 0
    parts: list[str] = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            first = first or number
            continues = line.rstrip().endswith("\\")
            parts.append(line.rstrip()[:-1] if continues else line)
            if not continues:
                yield first, "".join(parts).strip()
                first = 0
                parts = []
    if "".join(parts).strip():
        yield first, "".join(parts).strip()


def _instruction(number: int, line: str) -> Instruction:
    word, rest = [*line.split(None, 1), ""][:2]
    if (word := word.upper()) == "ONBUILD":
        raise ValueError("ONBUILD is not supported")
    if word not in _KNOWN:
        raise ValueError(f"{quoted(word)} is not an instruction. {suggest(word, map(str.lower, _KNOWN))}")
    options = {}
    while word in _OPTIONS and (found := re.match(r"--([\w-]+)=?(\S*)\s*", rest)):
        if found[1] not in _OPTIONS[word]:
            raise ValueError(f"{word} --{found[1]} is not supported. Take it out")
        options[found[1]] = found[2]
        rest = rest[found.end() :]
    if not rest or rest.endswith("\\") or len(line.encode()) > MAX_LINE:
        raise ValueError(f"{word} has nothing after it, a stray backslash, or more than {MAX_LINE:,} bytes")
    if word in _OPTIONS and re.search(r"(?:^|\s)<<-?['\"]?[A-Za-z_]", re.sub(rf"(?<![<-])(?:{_QUOTED})", "", rest)):
        raise ValueError("here-documents are not supported. Put the text in a file, and COPY that")
    return Instruction(number, word, rest, options)


def _add(recipe: Recipe, instruction: Instruction) -> None:
    if instruction.word == "ARG":
        declared(instruction)
    if instruction.word == "FROM":
        if not (found := re.fullmatch(r"(?i)(\S+)(?:\s+as\s+([a-z][\w.-]*))?", instruction.rest)):
            raise ValueError("FROM takes an image, and then maybe AS and a name")
        recipe.stages.append(Stage(instruction, found[1], found[2] and found[2].lower(), []))
    elif recipe.stages:
        recipe.stages[-1].steps.append(instruction)
    elif instruction.word == "ARG":
        recipe.arguments.append(instruction)
    else:
        raise ValueError("only ARG may come before the first FROM")
