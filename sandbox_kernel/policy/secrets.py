"""Secrets in the settings: where each value comes from, and where it may be sent."""

import functools
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..errors import suggest
from ..text import quoted
from . import values
from .hosts import Endpoint
from .rules import Rule, is_broad, parse_entry
from .values import Key, Keys

PLACEHOLDER_PREFIX = "sandbox-secret-"
MAX_SECRETS = 100
MAX_VALUE_BYTES = 16 * 1024
CREDENTIAL_HEADERS = (
    *("authorization", "x-api-key", "api-key", "apikey", "x-goog-api-key", "x-auth-token", "x-access-token"),
    *("private-token", "ocp-apim-subscription-key"),
)
_FRAMING_HEADERS = ("host", "content-length", "transfer-encoding", "connection", "upgrade")
# A server may resolve any of these to a path outside the prefix that we matched.
_AMBIGUOUS = re.compile(r"(^|/)\.\.?(/|$)|//|[\\;#]|%(2e|2f|5c|25|3b|00)", re.IGNORECASE)


@dataclass(frozen=True)
class SecretScope:
    """The requests that may carry a secret. Empty `methods` or `paths` allow all."""

    hosts: tuple[Rule, ...]
    headers: tuple[str, ...] = ()
    """The headers that may carry the secret, besides CREDENTIAL_HEADERS."""
    methods: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    query: bool = False
    body: bool = False

    def is_for(self, endpoint: Endpoint) -> bool:
        """Return True if the secret may be sent to this endpoint."""
        return any(rule.allows(endpoint) for rule in self.hosts)

    def permits(self, methods: set[str], path: str) -> bool:
        """Return True if a request's method and path are in scope.

        `methods` holds every method that a server might take the request to have.
        """
        if self.methods and not methods <= set(self.methods):
            return False
        return not self.paths or (not _AMBIGUOUS.search(path) and any(is_below(path, top) for top in self.paths))


@dataclass(frozen=True)
class SecretSetting:
    """One secret of a profile. Exactly one of its sources is set."""

    scope: SecretScope
    from_env: str | None = None
    from_file: str | None = None
    from_command: tuple[str, ...] | None = None


def is_below(path: str, top: str) -> bool:
    """Return True if a URL's path is `top` or lies below it."""
    return f"{path}/".startswith(f"{top.rstrip('/')}/")


def read_secrets(value: object) -> dict[str, SecretSetting]:
    """Read a profile's `secrets` table."""
    entries = values.table(value)
    if len(entries) > MAX_SECRETS:
        raise ValueError(f"it has {len(entries)} secrets, and the limit is {MAX_SECRETS}")
    secrets = {}
    for name, entry in entries.items():
        try:
            secrets[values.variable(name)] = _setting(entry)
        except ValueError as error:
            raise ValueError(f"in {quoted(name)}, {error}") from None
    return secrets


def read_scope(entry: Mapping[str, object]) -> SecretScope:
    """Read the keys of a secret that say where it may be sent."""
    for key in entry:
        if key not in _SCOPE:
            raise ValueError(f"{quoted(key)} is not a key of a secret. {suggest(key, [*_SCOPE, *_SOURCES])}")
    if not entry.get("hosts"):
        raise ValueError('it needs the hosts that it may go to, as in hosts = ["api.example.org"]')
    return SecretScope(**{key: _SCOPE[key](value) for key, value in entry.items()})  # type: ignore[arg-type]


def read_value(text: str) -> str:
    """Check a secret's value, and strip the white space around it. An error never quotes the value."""
    value = text.strip()
    if not value:
        raise ValueError("it is empty")
    if not (value.isascii() and value.isprintable()):
        raise ValueError("it holds a line break, or another character that a header cannot carry")
    if len(value) > MAX_VALUE_BYTES:
        raise ValueError("it is longer than 16 KiB")
    return value


def _setting(entry: object) -> SecretSetting:
    if not isinstance(entry, dict) or "value" in entry:
        raise ValueError("the value does not go in the settings: give from_env, from_file or from_command, and hosts")
    scope = read_scope({key: value for key, value in entry.items() if key not in _SOURCES})
    sources = {key: read(entry[key]) for key, read in _SOURCES.items() if key in entry}
    if len(sources) != 1:
        raise ValueError("it needs exactly one of from_env, from_file and from_command")
    return SecretSetting(scope, **sources)  # type: ignore[arg-type]


def _host(text: str) -> Rule:
    rule = parse_entry(text)
    if isinstance(rule, str) or is_broad(rule):
        raise ValueError(f"{quoted(text)} is too broad for a secret: name the API's own host")
    if rule.port == 80:
        raise ValueError(f"a secret goes only over HTTPS: write {quoted(str(Rule(rule.target)))}")
    return replace(rule, port=rule.port or 443)


def _header(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,100}", text) or text.lower() in _FRAMING_HEADERS:
        raise ValueError(f"{quoted(text)} is not a header that can carry a secret")
    return text.lower()


def _method(text: str) -> str:
    return values.choice("get", "head", "post", "put", "patch", "delete", "options")(text).upper()


def _path(text: str) -> str:
    path = text.removesuffix("*") if text.endswith("/*") else text
    if not re.fullmatch(r"/[!-~]*", path) or set(path) & set("*?") or _AMBIGUOUS.search(path):
        raise ValueError(f'{quoted(text)} is not a path such as "/v1/chat", which covers all below it too')
    return path


def _file(value: object) -> str:
    if not (path := values.text(value)).startswith(("/", "~/")):
        raise ValueError("from_file must be a full path, beginning with / or ~/")
    return path


def _command(value: object) -> tuple[str, ...]:
    words = tuple(shlex.split(value)) if isinstance(value, str) else values.many(str)(value)
    if not words:
        raise ValueError("from_command is empty")
    return tuple(map(values.text, words))


_SCOPE: Keys = {
    "hosts": Key(
        values.many(_host),
        "list of rules",
        "required",
        "The hosts that may receive the secret, on port 443 unless a rule names another. The sandbox may also reach "
        "them, within the ceiling. `*`, a preset and a public suffix are refused.",
    ),
    "headers": Key(
        values.many(_header), "list of names", "`[]`", "More headers in which the placeholder is replaced by the value."
    ),
    "methods": Key(values.many(_method), "list of methods", "all", "The HTTP methods that may carry the secret."),
    "paths": Key(
        values.many(_path),
        "list of paths",
        "all",
        'The paths that may receive the secret. `"/v1/chat"` also covers what is below it. A request whose path has '
        "`..` or the like never matches.",
    ),
    "query": Key.flag("`false`", "Replace the placeholder in a URL's query too."),
    "body": Key.flag(
        "`false`",
        "Replace the placeholder in a request's body too. The body must have a known size of at most 1 MiB, and no "
        "encoding or checksum.",
    ),
}
SCOPE_KEYS = tuple(_SCOPE)
_SOURCES: Keys = {
    "from_env": Key(
        lambda value: values.variable(values.text(value)),
        "name",
        "none",
        "Take the value from this environment variable of the program that starts the kernel or creates the sandbox.",
    ),
    "from_file": Key(
        _file, "path", "none", "Take the value from this file. Give a full path that no sandbox can reach."
    ),
    "from_command": Key(
        _command,
        "text, or list of words",
        "none",
        "Take the value from this command, which must print it within 60 s. The program that starts the kernel or "
        "creates the sandbox runs it in `/`, with no shell and no input.",
    ),
}
KEYS: Keys = {**_SOURCES, **_SCOPE}


# The environment variables that well-known services read their keys from, and the hosts of those services.
_GEMINI = {"hosts": ["generativelanguage.googleapis.com"], "query": True}
_GITHUB = {"hosts": ["api.github.com", "github.com", "raw.githubusercontent.com"]}
_HUGGING_FACE = {"hosts": ["huggingface.co", "router.huggingface.co", "api-inference.huggingface.co"]}
_COHERE = {"hosts": ["api.cohere.com", "api.cohere.ai"]}
_LANGSMITH = {"hosts": ["api.smith.langchain.com", "eu.api.smith.langchain.com"]}

KNOWN_SCOPES: dict[str, object] = {
    "ANTHROPIC_API_KEY": "api.anthropic.com",
    "CEREBRAS_API_KEY": "api.cerebras.ai",
    "CO_API_KEY": _COHERE,
    "COHERE_API_KEY": _COHERE,
    "DEEPSEEK_API_KEY": "api.deepseek.com",
    "ELEVENLABS_API_KEY": {"hosts": ["api.elevenlabs.io"], "headers": ["xi-api-key"]},
    "FIREWORKS_API_KEY": "api.fireworks.ai",
    "FRED_API_KEY": {"hosts": ["api.stlouisfed.org"], "query": True},
    "GEMINI_API_KEY": _GEMINI,
    "GH_TOKEN": _GITHUB,
    "GITHUB_TOKEN": _GITHUB,
    "GOOGLE_API_KEY": _GEMINI,
    "GROQ_API_KEY": "api.groq.com",
    "HF_TOKEN": _HUGGING_FACE,
    "HUGGING_FACE_HUB_TOKEN": _HUGGING_FACE,
    "HUGGINGFACEHUB_API_TOKEN": _HUGGING_FACE,
    "KAGGLE_KEY": {"hosts": ["www.kaggle.com", "api.kaggle.com"]},
    "LANGCHAIN_API_KEY": _LANGSMITH,
    "LANGSMITH_API_KEY": _LANGSMITH,
    "MISTRAL_API_KEY": "api.mistral.ai",
    "OPENAI_API_KEY": "api.openai.com",
    "OPENROUTER_API_KEY": "openrouter.ai",
    "PERPLEXITY_API_KEY": "api.perplexity.ai",
    "REPLICATE_API_TOKEN": "api.replicate.com",
    "SERPAPI_API_KEY": {"hosts": ["serpapi.com"], "query": True},
    "TAVILY_API_KEY": "api.tavily.com",
    "TOGETHER_API_KEY": {"hosts": ["api.together.xyz", "api.together.ai"]},
    "VOYAGE_API_KEY": "api.voyageai.com",
    "WANDB_API_KEY": "api.wandb.ai",
    "XAI_API_KEY": "api.x.ai",
}


@functools.lru_cache(256)
def known_scope(name: str) -> SecretScope | None:
    """Return where a well-known key may go, or None for any other name."""
    if (entry := KNOWN_SCOPES.get(name.upper())) is None:
        return None
    return read_scope(entry if isinstance(entry, dict) else {"hosts": [entry]})
