"""What a preset is read from, and what it yields."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ...policy.folders import with_home
from ...policy.hosts import Endpoint
from ...policy.rules import Rule

STAND_IN_TOKEN = "added-by-the-sandbox"
"""cargo will not ask a registry that wants a token unless it has one. The gateway replaces it."""


@dataclass(frozen=True)
class Surroundings:
    home: str
    prefix: str
    """The Python environment's."""
    variables: Mapping[str, str]
    trusted: Callable[[str], bool]
    """Whether a file is one that no guest could have written."""

    def expand_home(self, path: str) -> str:
        return with_home(path, self.home)


@dataclass(frozen=True)
class Credential:
    """The gateway adds it to GET and HEAD requests, on verified TLS to this endpoint. The guest never has it."""

    endpoint: Endpoint
    path: str
    """The part of the host that it is for. Of several for one endpoint, the longest that matches is used."""
    authorization: str = field(repr=False)
    """The whole value of that header."""
    password: str = field(repr=False)
    """The password or token by itself, so that an echo of it can be scrubbed."""


@dataclass
class Preset:
    rules: list[Rule] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    """Points the guest's tool at the same places, with no credentials."""
    files: dict[str, str] = field(default_factory=dict)
    """Likewise, by their paths in the box. The agent creates their folders."""
    ca_files: list[str] = field(default_factory=list)
    unverified: list[Rule] = field(default_factory=list)
    """The mirrors whose certificates the user has told the tool not to check. The gateway does not either."""
    credentials: list[Credential] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list, compare=False)
    """The host's settings files that it was read from. Any of them may hold a credential."""
