"""Which NVIDIA GPUs a profile asks for."""

from dataclasses import dataclass

ALL = 1024
"""As a count."""


@dataclass(frozen=True)
class Gpus:
    count: int = 0
    numbers: tuple[int, ...] = ()
    """Which ones, if that matters."""

    def __bool__(self) -> bool:
        return self.count > 0

    def at_most(self, most: int) -> "Gpus":
        return Gpus(min(self.count, most), self.numbers[:most])


def read_gpus(value: object) -> Gpus:
    if isinstance(value, list) and all(_is_number(item) for item in value):
        numbers = tuple(dict.fromkeys(value))
        return Gpus(len(numbers), numbers)
    try:
        return Gpus(read_count(value))
    except ValueError:
        raise ValueError('it must be "all", how many, as in 2, or which ones, as in [0, 3]') from None


def read_count(value: object) -> int:
    if value is True or (isinstance(value, str) and value.strip().lower() == "all"):
        return ALL
    if isinstance(value, int) and (value is False or _is_number(value)):
        return int(value)
    raise ValueError('it must be "all", or a whole number without quotes')


def _is_number(value: object) -> bool:
    return type(value) is int and 0 <= value < ALL
