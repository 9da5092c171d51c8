"""Which addresses are on the public internet.

The table is our own: `ipaddress.is_private` leaves out 100.64/10 and differs between Python versions.
"""

from enum import Enum
from ipaddress import ip_network

from .hosts import Address, unmapped


class Reach(Enum):
    PUBLIC = "public"
    PRIVATE = "private"
    """This machine or a private network, where a company's package mirror may be."""
    SPECIAL = "link-local or reserved"
    """Cloud metadata services, and ranges that embed or hide another address."""


# The first match wins.
_TABLE = [
    (ip_network(block), reach)
    for reach, blocks in (
        (Reach.SPECIAL, "0.0.0.0/8 169.254.0.0/16 192.0.0.0/24 192.88.99.0/24 224.0.0.0/3"),
        (Reach.SPECIAL, "100.100.100.200/32 168.63.129.16/32 fd00:ec2::/32"),  # metadata services
        (Reach.SPECIAL, "2001::/23 2002::/16"),  # Teredo and its neighbours, 6to4
        (Reach.PRIVATE, "10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 172.16.0.0/12 192.168.0.0/16"),
        (Reach.PRIVATE, "::1/128 fc00::/7"),
        # Set aside for benchmarks and documentation, and used as private space in practice.
        (Reach.PRIVATE, "192.0.2.0/24 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 2001:db8::/32 3fff::/20"),
        (Reach.PUBLIC, "0.0.0.0/0 2000::/3"),
    )
    for block in blocks.split()
]


def classify(address: Address) -> Reach:
    address = unmapped(address)
    return next((reach for block, reach in _TABLE if address in block), Reach.SPECIAL)
