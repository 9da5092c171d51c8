"""Measurements, each beside its baseline in the same run. Run them with `python -m benchmarks`."""
