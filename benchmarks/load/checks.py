"""The sizes of a run, and what it has found."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    kernels: int
    users: int
    idle: float
    cycles: int
    kills: int
    seed: int
    engines: list[str] | None
    costs: bool
    """Whether to take the figures that depend on the clock."""


class Checks:
    def __init__(self) -> None:
        self.failed: list[str] = []

    def that(self, claim: str, holds: object, otherwise: object = "") -> None:
        print(f"{'ok    ' if holds else 'FAILED'}  {claim}" + ("" if holds else f": {otherwise}"), flush=True)
        if not holds:
            self.failed.append(claim)

    def none(self, claim: str, exceptions: list[str]) -> None:
        self.that(claim, not exceptions, "".join(f"\n          {line}" for line in exceptions[:20]))

    def cost(self, claim: str, ratio: float, most: float) -> None:
        self.that(f"{claim}, {ratio:.2f}x (at most {most}x)", ratio <= most, "missed")


def note(text: str) -> None:
    print(f"        {text}", flush=True)
