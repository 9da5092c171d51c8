"""Timing several contenders in turn, and printing their ratios."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

MIB = 1 << 20
Samples = list[float]
_WIDTHS = 33, 19, 15, 19, 6, 13
_UNITS = {"s": 1, "ms": 0.001, "MiB": MIB}


def interleaved(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Samples]:
    """Sample each contender `rounds` times, after one round to warm up. They take turns, so drift affects all alike."""
    samples: dict[str, Samples] = {name: [] for name in contenders}
    rng = random.Random(0)
    for _ in range(rounds + 1):
        # Shuffle the order, since whichever runs next pays for what the last one is still cleaning up.
        for name in rng.sample(list(contenders), len(contenders)):
            samples[name].append(contenders[name]())
    return {name: times[1:] for name, times in samples.items()}


def timed(work: Callable[[], object]) -> float:
    started_at = time.perf_counter()
    work()
    return time.perf_counter() - started_at


def report(measure: str, ours: Samples, against: str, baseline: Samples, target: float, unit: str = "ms") -> bool:
    """Print one row. Return True if the ratio of the medians is within the target."""
    ratio = statistics.median(ours) / statistics.median(baseline)
    shown = f"{ratio:.{2 if ratio >= 0.1 else 3}f}x"
    verdict = f"{target}x, missed" if ratio > target else f"{target}x"
    _row(measure[0].upper() + measure[1:], _figures(ours, unit), against, _figures(baseline, unit), shown, verdict)
    return ratio <= target


def heading() -> None:
    _row("Measure", "Median (p95)", "Baseline", "Median (p95)", "Ratio", "Target")
    _row(*("-" * width for width in _WIDTHS))


def _row(*cells: str) -> None:
    """Print a row in Markdown, in the form of the table in docs/explanation/performance.md."""
    print("|", " | ".join(cell.ljust(width) for cell, width in zip(cells, _WIDTHS, strict=True)), "|", flush=True)


def _figures(samples: Samples, unit: str) -> str:
    if len(samples) == 1:
        return f"{samples[0] / _UNITS[unit]:.1f} {unit}"
    p95 = statistics.quantiles(samples, n=20, method="inclusive")[-1]
    return f"{statistics.median(samples) / _UNITS[unit]:.1f} {unit} ({p95 / _UNITS[unit]:.1f})"
