"""The keys of [regions.NAME]."""

from collections.abc import Callable, Mapping

READERS: Mapping[str, Callable[[object], object]] = {}
