"""Finding the keys in the text of a .env file, and writing that text with placeholders instead.

python-dotenv's own parser splits the text, so a value is exactly what `load_dotenv()` would have found. What that
parser skips, such as a comment or a broken line, can hold a key too. There the key is left out.
"""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from urllib.parse import unquote

from .secrets import PLACEHOLDER_PREFIX

HIDDEN = "<hidden>"

Span = tuple[int, int]

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD_WORD = re.compile(r".*(PASSWORD|PASSWD|PASSPHRASE|SECRET)S?|PASS|PASSCODE|PWD|PW|PIN")
_KEY_WORD = re.compile(
    r"(API|ACCESS|ACCOUNT|APP|AUTH|BOT|LICENSE|MASTER|PRIVATE|SECRET)?(KEY|TOKEN)S?"
    r"|CREDENTIALS?|CREDS|AUTH|AUTHORIZATION|BEARER|COOKIE|DSN|JWT|MNEMONIC|PAT|SALT|SAS|SIG|SIGNATURE|WEBHOOK"
)
# A name that ends in one of these says something about a key, or about something else, as in TOKEN_URL.
_DESCRIBING_WORD = re.compile(
    r"ALGORITHM|BUCKET|CACHE|COLUMN|COMMIT|COUNT|DAYS|DIR|DIRECTORY|DOMAIN|EMAIL|ENABLED|ENDPOINT|EXPIRY|FIELD|FILE"
    r"|FOLDER|HOME|HOST|HOURS|ID|LENGTH|LIMIT|METHOD|MINUTES|MODE|MODEL|NAME|PATH|PORT|PREFIX|PROJECT|PROVIDER|REGION"
    r"|REVISION|SCOPE|SECONDS|SHA|SIZE|TIMEOUT|TTL|TYPE|URI|URL|USER|USERNAME|VERSION"
)
_KEY_OF_DATA = re.compile(r"(CACHE|FOREIGN|INDEX|JOIN|OBJECT|PARTITION|PRIMARY|ROUTING|SORT) KEYS?$")
_SWITCH = re.compile(r"true|false|yes|no|on|off|none|null|[\d.]{1,7}", re.IGNORECASE)
_PATH = re.compile(r"(\.{1,2}|~|[A-Z]:)[/\\][^=]*|/(?:[\w .-]+/)+[\w .-]*|[\w/.-]+\.(json|pem|key|txt)")
_REFERENCE = re.compile(r"\$\{\w+\}|\$[A-Z_]+|\$\(.*\)")
_PLACEHOLDER = re.compile(PLACEHOLDER_PREFIX + r"[0-9a-f]{32}")

_BRANDED = re.compile(
    r"(?<![\w-])(?:sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|hf_|gsk_|pypi-|npm_|AKIA|ASIA|AIza|eyJ)"
    r"(?=[\w.-]{0,200}\d)[\w.-]{12,}"
)
_LONG_WORD = re.compile(r"[\w+-]{16,}=*")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
# People leave @ and / unescaped in a password, so it runs to the last @. A port with a path after it is none.
_URL_PASSWORD = re.compile(r"://[^\s:/]{0,200}:(?!\d+[/,])([^\s,]{1,2000}|\S{1,2000})@")
_GO_PASSWORD = re.compile(r"^\w+:(\S{1,2000})@(?:tcp|unix)\(")
_URL_HOST = re.compile(r"(?:://(?:[^\s/@]{0,2000}@)?)([^\s/?]*)")
_INNER_NAME = re.compile(r"""(?<![\w.-])([\w.-]{1,100})["']?[ \t]*[=:][ \t]*""")
_INNER_VALUE = re.compile(r""""([^"\n]*)"|'([^'\n]*)'|\{([^}\n]{0,500})\}|((?:(?:Bearer|Basic) )?[^\s;&"']+)""")
_REST_OF_LINE = re.compile(r"([^\r\n]+)")
_VALUE_START = re.compile(r"[^=]*=[^\S\r\n]*")
_QUOTED = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", re.DOTALL)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY")


@dataclass(frozen=True)
class Key:
    name: str
    value: str = field(repr=False)
    """All of the variable's value, or only a part such as the password in a URL."""
    placeholder: str


@dataclass(frozen=True)
class Masked:
    text: str = field(repr=False)
    keys: list[Key]
    """Those that are revealed too."""
    holds_credentials: bool


def mask(
    text: str, placeholder: Callable[[str, int], str], is_revealed: Callable[[str], bool], is_template: bool = False
) -> Masked:
    """Replace each key in a .env file's text by `placeholder(name, number)`, where `number` counts that name's keys.

    In a template, such as .env.example, a name says nothing: only a value that looks real counts.
    """
    from dotenv.parser import parse_stream  # Jupyter's server imports this module, and seldom needs that

    pieces: list[str] = []
    keys: list[Key] = []
    counts: dict[str, int] = {}
    has_stray_keys = in_private_key = False

    def without_stray_keys(part: str) -> str:
        nonlocal has_stray_keys
        shown = hide_keys(part, is_template)
        has_stray_keys |= shown != part
        return shown

    def add_key(name: str, value: str) -> str:
        counts[name] = counts.get(name, 0) + 1
        keys.append(Key(name, value, placeholder(name, counts[name])))
        return keys[-1].placeholder

    for name, value, (written, _), _ in parse_stream(io.StringIO(text, newline="")):
        if in_private_key:  # the later lines of one that was pasted without quotes
            in_private_key = "-----END" not in written
            continue
        in_private_key = bool(_PRIVATE_KEY.search(written)) and "-----END" not in written
        has_stray_keys |= in_private_key
        if not (name and value) or _is_random(name):
            pieces.append(without_stray_keys(written))
            continue
        start, end = _value_span(written, value)
        shown = _masked_value(name, value, written[start:end], is_template, add_key)
        pieces += [written[:start], written[start:end] if is_revealed(name) else shown]
        pieces.append(without_stray_keys(written[end:]))
    return Masked("".join(pieces), keys, bool(keys) or has_stray_keys)


def hide_keys(text: str, is_template: bool = False) -> str:
    """Leave out whatever looks like a key in text of no known form, such as a comment."""
    spans = [*_random_spans(text), *_url_passwords(text), *_inner_keys(text, to_end_of_line=True)]
    return _replace(text, _real_spans(text, spans, is_template), lambda _: HIDDEN)


def is_key_name(name: str) -> bool:
    """Whether a name such as DB_PASSWORD or apiKey says that its value is a key."""
    words = _words(name)
    if not words or _KEY_OF_DATA.search(" ".join(words)):
        return False
    if _DESCRIBING_WORD.fullmatch(words[-1]) and words[-2:] != ["KEY", "ID"]:
        return False
    return any(_PASSWORD_WORD.fullmatch(word) or _KEY_WORD.fullmatch(word) for word in words)


def looks_random(text: str) -> bool:
    """Whether some part of a text has the look of a generated key."""
    return any(_random_spans(text))


def _masked_value(name: str, value: str, written: str, is_template: bool, add_key: Callable[[str, str], str]) -> str:
    """The value as it is to be written. `add_key` takes a name and a key, and returns the placeholder."""
    if _is_no_value(value):
        return written
    is_named = is_key_name(name) and not _is_a_setting(name, value) and not is_template
    is_described = bool(_DESCRIBING_WORD.fullmatch("".join(_words(name)[-1:])))
    is_url = "://" in value
    if not (_PRIVATE_KEY.search(value) or (is_named and not is_url)):
        spans = [*_url_passwords(written), *_inner_keys(written)]
        spans += _random_spans_in_url(written) if is_url else []
        if spans := _real_spans(written, spans, is_template):
            return _replace(written, spans, lambda part: add_key(name, unquote(part) if is_url else part))
        is_random = looks_random(value) and not (is_url or is_described or _PATH.fullmatch(value))
        if not (is_named or is_random or _BRANDED.search(value)):
            return written
    quote = written[0] if written[0] in "\"'" else ""
    return f"{quote}{add_key(name, value)}{quote}"


def _value_span(written: str, value: str) -> Span:
    """Where the value is in a variable's lines, with its quotes."""
    before = _VALUE_START.match(written)
    start = before.end() if before else 0
    if quoted := _QUOTED.match(written, start):
        return quoted.span()
    return start, start + len(value) if written.startswith(value, start) else len(written.rstrip())


def _words(name: str) -> list[str]:
    return [word.upper() for word in _WORDS.findall(name)]


def _is_no_value(text: str) -> bool:
    return not text or bool(_REFERENCE.fullmatch(text) or _PLACEHOLDER.fullmatch(text)) or text == HIDDEN


def _is_a_setting(name: str, value: str) -> bool:
    """Whether it is a case such as MAX_TOKENS=500 or SSH_KEY=~/.ssh/id_rsa. A password may look like either."""
    words = _words(name)
    if _PASSWORD_WORD.fullmatch(words[-1]) or (words[-1] == "KEY" and len(value) > 3 and value.isdigit()):
        return False
    return bool(_SWITCH.fullmatch(value) or (_PATH.fullmatch(value) and not looks_random(value)))


def _is_random(word: str) -> bool:
    for run in re.findall(r"[A-Za-z0-9]{16,}", word):
        has_both_cases = run != run.lower() and run != run.upper()
        if not (run.isalpha() or run.isdigit()) and (has_both_cases or len(run) >= 20):
            return True
    return bool(_UUID.search(word))


def _random_spans(text: str) -> Iterator[Span]:
    yield from (found.span() for found in _BRANDED.finditer(text))
    for found in _LONG_WORD.finditer(text):
        if _is_random(found[0]) and not _PLACEHOLDER.search(found[0]):
            yield found.span()


def _random_spans_in_url(text: str) -> list[Span]:
    """Those in a login, a path or a query, as webhooks have them. A host's name is no key."""
    hosts = [found.span(1) for found in _URL_HOST.finditer(text)]
    return [span for span in _random_spans(text) if not any(start <= span[0] < end for start, end in hosts)]


def _url_passwords(text: str) -> list[Span]:
    return [found.span(1) for pattern in (_URL_PASSWORD, _GO_PASSWORD) for found in pattern.finditer(text)]


def _inner_keys(text: str, to_end_of_line: bool = False) -> Iterator[Span]:
    """The values of pairs such as `Password=…;` in a connection string, `?key=…` in a URL, or "token": "…"."""
    pattern = _REST_OF_LINE if to_end_of_line else _INNER_VALUE
    position = 0
    while name := _INNER_NAME.search(text, position):
        position = name.end()
        is_login = text.endswith("//", 0, name.start())
        value = pattern.match(text, position) if is_key_name(name[1]) and not is_login else None
        if value and value.lastindex and not _is_a_setting(name[1], value[value.lastindex].strip("\"'")):
            position = value.end()
            yield value.span(value.lastindex)


def _real_spans(text: str, spans: list[Span], is_template: bool) -> list[Span]:
    """Sort the spans, join those that overlap, and drop those that hold no key."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        part = text[start:end]
        if _is_no_value(part.strip("\"'")) or (is_template and not looks_random(part)):
            continue
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def _replace(text: str, spans: list[Span], by: Callable[[str], str]) -> str:
    pieces = []
    position = 0
    for start, end in spans:
        pieces += [text[position:start], by(text[start:end])]
        position = end
    return "".join([*pieces, text[position:]])
