"""A company's proxy, through which the gateway reaches everything else."""

import base64
from dataclasses import dataclass, field
from urllib.parse import unquote

from . import values
from .hosts import Endpoint, parse_endpoint
from .rules import Rule


@dataclass(frozen=True)
class Upstream:
    endpoint: Endpoint
    authorization: str | None = field(repr=False)
    bypassed: tuple[Rule, ...] = ()


def read_proxy(value: object) -> Upstream:
    """Its errors never quote it, since it may hold a password."""
    scheme, _, rest = values.text(value).strip().rpartition("://")
    login, _, place = rest.rstrip("/").rpartition("@")
    try:
        if scheme.lower() not in ("", "http"):
            raise ValueError
        endpoint = parse_endpoint(place, default_port=80)
    except ValueError:
        raise ValueError('it must be like "http://proxy.example.org:3128", with any user:password@ first') from None
    pair = unquote(login if ":" in login else f"{login}:")
    return Upstream(endpoint, f"Basic {base64.b64encode(pair.encode()).decode()}" if login else None)
