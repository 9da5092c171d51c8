"""Finding the keys in the text of a .env file, and writing that text with placeholders instead.

python-dotenv's own parser splits the text, so a value is exactly what `load_dotenv()` would have found. What that
parser skips, such as a comment or a broken line, can hold a key too. There the key is left out.
"""

import functools
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from urllib.parse import unquote

from .secrets import PLACEHOLDER_PREFIX

HIDDEN = "<hidden>"

Span = tuple[int, int]

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD_WORD = re.compile(
    r".*(PASSWORD|PASSWD|PASSPHRASE|SECRET)S?|(?!(BY|COM|LOW|HIGH|BAND|MULTI|OVER)PASS|.*ASKPASS|OLDPWD).*(PASS|PWD|PW)"
    r"|PASSCODE|PIN"
)
_KEY_WORD = re.compile(
    r"(API|ACCESS|ACCOUNT|APP|AUTH|BOT|LICENSE|MASTER|PRIVATE|SECRET)?(KEY|TOKEN)S?"
    r"|.+(TOKEN|(API|ACCESS|SECRET)KEY)"
    r"|CREDENTIALS?|CREDS|AUTH|AUTHORIZATION|BEARER|COOKIE|DSN|JWT|MNEMONIC|PAT|SALT|SAS|SIG|SIGNATURE|WEBHOOK"
)
# A name that ends in one of these says something about a key, or about something else, as in TOKEN_URL.
_DESCRIBING_WORD = re.compile(
    r"ALGORITHM|BUCKET|CACHE|COLUMN|COMMIT|COUNT|DAYS|DIR|DIRECTORY|DOMAIN|EMAIL|ENABLED|ENDPOINT|EXPIRY|FIELD|FILE"
    r"|FOLDER|HOME|HOST|HOURS|ID|LENGTH|LIMIT|METHOD|MINUTES|MODE|MODEL|NAME|PATH|PORT|PREFIX|PROJECT|PROVIDER|REGION"
    r"|REVISION|SCOPE|SECONDS|SHA|SIZE|TIMEOUT|TTL|TYPE|URI|URL|USER|USERNAME|VERSION"
)
_KEY_OF_DATA = re.compile(r"(CACHE|FOREIGN|INDEX|JOIN|OBJECT|PARTITION|PRIMARY|ROUTING|SORT) KEYS?$")
# Such a name may hold a key, but not when its value is a plain word, as in TARGET_KEY=label or PAD_TOKEN=<pad>.
_NAME_OF_DATA = re.compile(
    r"(TARGET|LABEL|GROUP|GROUP BY|MERGE|LOOKUP|UNIQUE|ID|ROW|COLUMN|FIELD|FEATURE|TEXT|IMAGE|INPUT|OUTPUT|DATE|TIME"
    r"|TIMESTAMP|METRIC|SPLIT|BATCH|SHARD|DICT) KEYS?"
    r"|(PAD|PADDING|EOS|BOS|EOT|UNK|SEP|CLS|MASK|START|END|STOP|SPECIAL|IMAGE) ?TOKENS?"
    r"|(AZURE )?KEY (VAULT|RING|SPACE|COL|COLS|COLUMNS|FIELDS|FORMAT|SEPARATOR|DELIMITER|WORDS)"
    r"|TOKEN (FORMAT|SEPARATOR|DELIMITER|ENCODING|ISSUER|AUDIENCE)|AUTH (SCHEME|BACKEND)"
)
_PLAIN_WORDS = re.compile(r"[A-Za-z_ ,.<>|/\[\]-]{1,60}\d{0,2}")
_DATA_FILE = re.compile(
    r"[\w/=. -]+\.(csv|tsv|parquet|feather|jsonl|xlsx?|xml|ya?ml|zip|gz|tar|pkl|npy|npz|h5|nc|pt|png|jpe?g|tiff?|pdf)"
    r"|([a-z_-]+/)([a-z_-]+/|\d{1,4}/)*"
)
_PART_OF_LOGIN = re.compile(r"ACCOUNT|DATABASE|DB|DBNAME|DRIVER|HOSTNAME|LOGIN|ROLE|SCHEMA|SERVER|SSLMODE|WAREHOUSE")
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
# Oracle's user/password@host. Without "jdbc:", only a port or a descriptor tells it from owner/repository@branch.
_JDBC_PASSWORD = re.compile(r"(?i:jdbc:oracle:)\w+:[^\s/@:]{1,200}/(\S{1,2000})@")
_ORACLE_PASSWORD = re.compile(r"""(?<![^\s"'=])\w{1,200}/(\S{1,2000})@(?://|\(|[\w.-]{1,200}:\d+[/:])""")
_KEY_IN_SENTENCE = re.compile(
    r"\b(?:pass(?:word|wd|phrase|code)?|pwd?|pin|secret|token|(?:api)?key)\b"
    r"(?=(?P<verb>(?: +\S+){0,4}? +(?:is|was)(?: now)?:?)? +(?P<word>\S+)(?P<end>[ \t]*(?:[\r\n]|$))?)",
    re.IGNORECASE,
)
_LIKE_A_PASSWORD = re.compile(r"(?!.*://)(?=.*\d).{4,}|.*[A-Za-z][!@#$%^&*]+[A-Za-z].*")
_WORD_ABOUT_A_KEY = re.compile(r"(\w+ed|optional|empty|blank|set|unset|here|below|above|missing|secret|private)\W*")
_URL_HOST = re.compile(r"(?:://(?:[^\s/@]{0,2000}@)?)([^\s/?]*)")
_INNER_NAME = re.compile(r"""(?<![\w.-])([\w.-]{1,100})["']?[ \t]*[=:][ \t]*""")
_INNER_VALUE = re.compile(r""""([^"\n]*)"|'([^'\n]*)'|\{([^}\n]{0,500})\}|((?:(?:Bearer|Basic) )?[^\s;&"']+)""")
_REST_OF_LINE = re.compile(r"([^\r\n]+)")
_VALUE_START = re.compile(r"[^=]*=[^\S\r\n]*")
_QUOTED = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", re.DOTALL)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY")


@dataclass(frozen=True)
class Key:
    """One credential that was found in a .env file."""

    name: str
    value: str = field(repr=False)
    """The variable's whole value, or only its secret part, such as the password in a URL."""
    placeholder: str


@dataclass(frozen=True)
class Masked:
    """A file's text with its credentials replaced."""

    text: str = field(repr=False)
    keys: list[Key]
    """All keys that were found, including those that the user has revealed."""
    holds_credentials: bool


def mask(
    text: str, placeholder: Callable[[str, int], str], is_revealed: Callable[[str], bool], is_template: bool = False
) -> Masked:
    """Replace each key in a .env file's text by `placeholder(name, number)`, where `number` counts that name's keys.

    In a template, such as .env.example, a name says nothing: only a value that looks real counts.
    """
    from dotenv.parser import parse_stream  # Jupyter's server imports this module, but seldom needs the parser

    pieces: list[str] = []
    keys: list[Key] = []
    counts: dict[str, int] = {}
    has_stray_keys = False
    in_private_key = False

    def without_stray_keys(part: str) -> str:
        nonlocal has_stray_keys
        shown = _hide_keys(part, is_template)
        has_stray_keys |= shown != part
        return shown

    def add_key(name: str, value: str) -> str:
        counts[name] = counts.get(name, 0) + 1
        keys.append(Key(name, value, placeholder(name, counts[name])))
        return keys[-1].placeholder

    for name, value, (written, _), _ in parse_stream(io.StringIO(text, newline="")):
        if in_private_key:  # a later line of a private key that was pasted without quotes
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


def _hide_keys(text: str, is_template: bool) -> str:
    """Hide whatever looks like a key in text of no known form, such as a comment."""
    spans = [*_random_spans(text), *_url_passwords(text), *_inner_keys(text, to_end_of_line=True)]
    spans += _keys_in_sentences(text)
    return _replace(text, _real_spans(text, spans, is_template), lambda _: HIDDEN)


def is_key_name(name: str) -> bool:
    """Return True if a name, such as DB_PASSWORD or apiKey, says that its value is a key."""
    words = _words(name)
    if not words or _KEY_OF_DATA.search(" ".join(words)):
        return False
    if _DESCRIBING_WORD.fullmatch(words[-1]) and words[-2:] != ["KEY", "ID"]:
        return False
    return any(_PASSWORD_WORD.fullmatch(word) or _KEY_WORD.fullmatch(word) for word in words)


def looks_random(text: str) -> bool:
    """Return True if some part of a text looks like a generated key."""
    return any(_random_spans(text))


def _masked_value(name: str, value: str, written: str, is_template: bool, add_key: Callable[[str, str], str]) -> str:
    """Return a value's text with its keys replaced. `add_key` takes a name and a key, and returns the placeholder."""
    if _is_no_value(value):
        return written
    is_named = is_key_name(name) and not _is_a_setting(name, value) and not is_template
    is_described = bool(_DESCRIBING_WORD.fullmatch("".join(_words(name)[-1:])))
    is_url = "://" in value
    if is_named and (shown := _masked_json(value, functools.partial(add_key, name))):
        is_quoted = written[0] in "\"'"
        return "'" + re.sub(r"['\\]", r"\\\g<0>", shown) + "'" if is_quoted else shown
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


def _masked_json(value: str, add_key: Callable[[str], str]) -> str | None:
    """Replace the secret parts of credentials in JSON. Return None if the value must be replaced whole.

    Every part counts as secret, unless its name says that it is something else, as "user" and "host" do.
    """

    def can_be_split(item: object) -> bool:
        if isinstance(item, dict):  # in a table of keys, the names may be the secrets
            has_named_key = any(map(is_key_name, item))
            has_plain_names = all(re.fullmatch(r"[A-Za-z_ -]{1,40}|\w+_x509_cert_url", name) for name in item)
            return has_named_key and has_plain_names and all(map(can_be_split, item.values()))
        return not isinstance(item, list) or all(map(can_be_split, item))

    def masked(name: str, item: object) -> object:
        if isinstance(item, dict):
            return {inner: masked(inner, each) for inner, each in item.items()}
        if isinstance(item, list):
            return [masked(name, each) for each in item]
        if item is None or isinstance(item, bool) or _is_no_value(text := str(item)):
            return item
        last_word = "".join(_words(name)[-1:])
        if is_key_name(name) or not (_DESCRIBING_WORD.fullmatch(last_word) or _PART_OF_LOGIN.fullmatch(last_word)):
            return add_key(text)
        shown = _masked_value(name, text, text, False, lambda _, part: add_key(part))
        return item if shown == text else shown

    try:
        parsed = json.loads(value)
        json.dumps(parsed, ensure_ascii=False).encode()  # a lone surrogate could not be written to the stand-in
        if not (isinstance(parsed, (dict, list)) and can_be_split(parsed)):
            return None
        return json.dumps(masked("", parsed), ensure_ascii=False)
    except (ValueError, RecursionError):
        return None


def _value_span(written: str, value: str) -> Span:
    """Find the value in a variable's lines, including its quotes."""
    before = _VALUE_START.match(written)
    start = before.end() if before else 0
    if quoted := _QUOTED.match(written, start):
        return quoted.span()
    return start, start + len(value) if written.startswith(value, start) else len(written.rstrip())


def _words(name: str) -> list[str]:
    """Split a name such as apiKey or API_KEY into uppercase words."""
    return [word.upper() for word in _WORDS.findall(name)]


def _is_no_value(text: str) -> bool:
    """Return True for text that cannot be a key: nothing, a reference to a variable, or a placeholder."""
    return not text or bool(_REFERENCE.fullmatch(text) or _PLACEHOLDER.fullmatch(text)) or text == HIDDEN


def _is_a_setting(name: str, value: str) -> bool:
    """Return True for a harmless value under a key's name, such as MAX_TOKENS=500 or SSH_KEY=~/.ssh/id_rsa.

    Under a password's name no value counts as harmless, since a password can look like anything.
    """
    words = _words(name)
    if _PASSWORD_WORD.fullmatch(words[-1]) or (words[-1] == "KEY" and len(value) > 3 and value.isdigit()):
        return False
    is_plain = _NAME_OF_DATA.fullmatch(" ".join(words)) and _PLAIN_WORDS.fullmatch(value)
    is_path = _PATH.fullmatch(value) or _DATA_FILE.fullmatch(value)
    return bool(_SWITCH.fullmatch(value) or ((is_plain or is_path) and not looks_random(value)))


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
    """Find the random parts of a URL's login, path and query, as a webhook has. A host name is never a key."""
    hosts = [found.span(1) for found in _URL_HOST.finditer(text)]
    return [span for span in _random_spans(text) if not any(start <= span[0] < end for start, end in hosts)]


def _url_passwords(text: str) -> list[Span]:
    patterns = _URL_PASSWORD, _GO_PASSWORD, _JDBC_PASSWORD, _ORACLE_PASSWORD
    return [found.span(1) for pattern in patterns for found in pattern.finditer(text)]


def _keys_in_sentences(text: str) -> Iterator[Span]:
    """Find the key in a remark such as "the password is hunter" or "old token abc123"."""
    for found in _KEY_IN_SENTENCE.finditer(text):
        word = found["word"]
        ends_statement = found["verb"] and found["end"] is not None and not _WORD_ABOUT_A_KEY.fullmatch(word.lower())
        if ends_statement or _LIKE_A_PASSWORD.fullmatch(word):
            yield found.span("word")


def _inner_keys(text: str, to_end_of_line: bool = False) -> Iterator[Span]:
    """Find the values of pairs such as `Password=…;` in a connection string, `?key=…` in a URL, or "token": "…"."""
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


def _replace(text: str, spans: list[Span], replacement: Callable[[str], str]) -> str:
    pieces = []
    position = 0
    for start, end in spans:
        pieces += [text[position:start], replacement(text[start:end])]
        position = end
    return "".join([*pieces, text[position:]])
