"""Which NVIDIA GPUs a profile asks for."""

from dataclasses import dataclass

ALL = 1024
"""The count that means every GPU."""


@dataclass(frozen=True)
class Gpus:
    """A request for GPUs. It is false if it asks for none."""

    count: int = 0
    numbers: tuple[int, ...] = ()
    """The numbers of the GPUs, if the request is for particular ones."""

    def __bool__(self) -> bool:
        return self.count > 0

    def at_most(self, most: int) -> "Gpus":
        return Gpus(min(self.count, most), self.numbers[:most])


def read_gpus(value: object) -> Gpus:
    """Read a profile's `gpus`: "all", a count, or a list of GPU numbers."""
    if isinstance(value, list) and all(_is_number(item) for item in value):
        numbers = tuple(dict.fromkeys(value))
        return Gpus(len(numbers), numbers)
    try:
        return Gpus(read_count(value))
    except ValueError:
        raise ValueError('it must be "all", how many, as in 2, or which ones, as in [0, 3]') from None


def read_count(value: object) -> int:
    """Read a count of GPUs, where "all" and true mean ALL."""
    if value is True or (isinstance(value, str) and value.strip().lower() == "all"):
        return ALL
    if isinstance(value, int) and (value is False or _is_number(value)):
        return int(value)
    raise ValueError('it must be "all", or a whole number without quotes')


def _is_number(value: object) -> bool:
    return type(value) is int and 0 <= value < ALL
