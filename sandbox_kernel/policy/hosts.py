"""Host names, addresses and ports, parsed once and strictly.

The rules, the resolver and the log all get the same `Endpoint`, so no spelling can mean one host to one of them and
another host to the next.
"""

import re
from dataclasses import dataclass
from enum import Enum
from ipaddress import IPv4Address, IPv6Address, ip_network

from ..text import quoted

Address = IPv4Address | IPv6Address
Host = str | Address

_LABEL = re.compile(r"[a-z0-9_-]{1,63}")
# The C resolver reads a name that ends like this as an address, in decimal, octal or hex.
_NUMERIC = re.compile(r"[0-9]+|0x[0-9a-f]*")

PEER_SUFFIX = ".sandbox.internal"
"""The ending of the host names by which linked sandboxes reach each other. No other host is reached under it."""
MAX_PEER_PORTS = 32
"""The most ports that one sandbox may reach on another. The guest's DNS stub listens on no more for one name."""


@dataclass(frozen=True)
class Endpoint:
    host: Host
    port: int

    def __str__(self) -> str:
        return f"{format_host(self.host)}:{self.port}"


def format_host(host: Host) -> str:
    return f"[{host}]" if isinstance(host, IPv6Address) else str(host)


def unmapped(address: Address) -> Address:
    """Return the IPv4 address inside an IPv4-mapped IPv6 address. Return any other address unchanged."""
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def parse_host(text: str) -> Host:
    """Parse an ASCII host name, an IPv4 address, or an IPv6 address in brackets, into its one normal form."""
    if not text.isascii():
        raise ValueError(f"{quoted(text)} is not an ASCII host name")
    if text.startswith("[") and text.endswith("]") and "%" not in text:
        try:
            return unmapped(IPv6Address(text[1:-1]))
        except ValueError:
            raise ValueError(f"{quoted(text)} is not an IPv6 address") from None
    name = text.lower().removesuffix(".")
    labels = name.split(".")
    if len(name) > 253 or not all(_LABEL.fullmatch(label) for label in labels):
        raise ValueError(f"{quoted(text)} is not a host name")
    if not _NUMERIC.fullmatch(labels[-1]):
        return name
    try:
        return IPv4Address(name)
    except ValueError:
        raise ValueError(f"{quoted(text)} is neither a name nor an address of four numbers") from None


def parse_port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 1 <= int(text) <= 65535:
        raise ValueError(f"{quoted(text)} is not a port from 1 to 65535")
    return int(text)


def split_port(text: str) -> tuple[str, int | None]:
    """Split `host:port`. The port is None if there is none, and the host is not checked."""
    host, colon, port = text.rpartition(":")
    if not colon or "]" in port:
        return text, None
    return host, parse_port(port)


def parse_endpoint(text: str, default_port: int | None = None) -> Endpoint:
    host, port = split_port(text)
    port = port or default_port
    if port is None:
        raise ValueError(f"{quoted(text)} needs a port, as in host:443")
    return Endpoint(parse_host(host), port)


def is_localhost(host: Host) -> bool:
    return isinstance(host, str) and (host == "localhost" or host.endswith(".localhost"))


class AddressClass(Enum):
    """The kind of network that an address belongs to. Each value is used in messages."""

    PUBLIC = "public"
    PRIVATE = "private"
    """This machine or a private network, where a company's package mirror may be."""
    SPECIAL = "link-local or reserved"
    """Cloud metadata services, and ranges that embed or hide another address."""


# The first match wins. `ipaddress.is_private` leaves out 100.64/10 and differs between Python versions.
_TABLE = [
    (ip_network(block), address_class)
    for address_class, blocks in (
        (AddressClass.SPECIAL, "0.0.0.0/8 169.254.0.0/16 192.0.0.0/24 192.88.99.0/24 224.0.0.0/3"),
        (AddressClass.SPECIAL, "100.100.100.200/32 168.63.129.16/32 fd00:ec2::/32"),  # metadata services
        (AddressClass.SPECIAL, "2001::/23 2002::/16"),  # Teredo and its neighbours, 6to4
        (AddressClass.PRIVATE, "10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 172.16.0.0/12 192.168.0.0/16"),
        (AddressClass.PRIVATE, "::1/128 fc00::/7"),
        # Set aside for benchmarks and documentation, and used as private space in practice.
        (AddressClass.PRIVATE, "192.0.2.0/24 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 2001:db8::/32 3fff::/20"),
        (AddressClass.PUBLIC, "0.0.0.0/0 2000::/3"),
    )
    for block in blocks.split()
]


def classify(address: Address) -> AddressClass:
    """Tell whether an address is public, private or special. One in no known range is special."""
    address = unmapped(address)
    return next((address_class for block, address_class in _TABLE if address in block), AddressClass.SPECIAL)


def is_peer_link(host: Host) -> bool:
    return isinstance(host, str) and host.endswith(PEER_SUFFIX)


def peer_host_name(name: str, id: str) -> str:
    """Return the host name by which linked sandboxes reach a sandbox. The id is used if the name does not fit.

    The child `a` of `box` is named `box:a`, and is at a.box.sandbox.internal.
    """
    try:
        return str(parse_host(".".join(reversed(name.split(":"))) + PEER_SUFFIX))
    except ValueError:
        return id + PEER_SUFFIX
