"""What pip and uv have in common: Python package indexes."""

import re

from ...policy.rules import Rule
from .builder import Builder
from .urls import Login, Mirror


def add_index(builder: Builder, mirror: Mirror, login: Login | None = None) -> str:
    """Allow an index or a page of links, and return its URL for the guest."""
    # An index keeps its files beside its `simple` folder, and a page of links beside itself.
    folder = re.sub(r"(?<=/)(\+?simple|[^/]+\.html?)/$", "", mirror.folder)
    url = builder.add(mirror, login or builder.from_netrc(mirror), folder)
    if (default := default_rules())[0].target == mirror.endpoint.host:
        builder.allow(default)
    return url


def default_rules() -> list[Rule]:
    """For the index that both tools use unless told otherwise, and for the host of its files."""
    # Imported here because it is not public, and its absence should break nothing but this preset.
    from pip._internal.models.index import PyPI

    return [Rule(host, 443, mirror=True) for host in (PyPI.netloc, PyPI.file_storage_domain)]
