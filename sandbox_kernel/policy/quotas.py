"""The keys of [quota]."""

from collections.abc import Callable, Mapping

READERS: Mapping[str, Callable[[object], object]] = {}
