"""Timing several contenders in turn, and printing their ratios."""

import random
import statistics
from collections.abc import Callable, Mapping

Samples = list[float]


def interleaved(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Samples]:
    """One round to warm up, and then `rounds`. Taking turns spreads the machine's drift over all of them."""
    samples: dict[str, Samples] = {name: [] for name in contenders}
    chance = random.Random(0)
    for _ in range(rounds + 1):
        # In changing order, since whichever runs next pays for what the last one is still cleaning up.
        for name in chance.sample(list(contenders), len(contenders)):
            samples[name].append(contenders[name]())
    return {name: times[1:] for name, times in samples.items()}


def report(measure: str, ours: Samples, against: str, baseline: Samples, target: float) -> bool:
    """Prints one row, and returns whether the ratio of the medians is within the target."""
    ratio = statistics.median(ours) / statistics.median(baseline)
    verdict = "met" if ratio <= target else "MISSED"
    print(f"{measure:26}{_figures(ours):24}{against:18}{_figures(baseline):24}{ratio:5.2f}x  {target}x {verdict}")
    return ratio <= target


def heading() -> None:
    print(f"{'measure':26}{'median (p95)':24}{'against':18}{'median (p95)':24}ratio   target")


def _figures(times: Samples) -> str:
    p95 = statistics.quantiles(times, n=20, method="inclusive")[-1]
    return f"{statistics.median(times) * 1000:.1f} ms ({p95 * 1000:.1f})"
