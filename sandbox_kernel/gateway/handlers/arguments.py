"""Checking a request's values with the readers that settings use."""

from collections.abc import Callable
from typing import TypeVar

from ...errors import SandboxError

T = TypeVar("T")
V = TypeVar("V")


def argument(name: str, read: Callable[[V], T], value: V) -> T:
    try:
        return read(value)
    except ValueError as error:
        raise SandboxError(
            "bad_request",
            f"The {name} is wrong: {error}" + "." * (str(error)[-1] not in ".?"),
            "Correct it and try again.",
        ) from None
