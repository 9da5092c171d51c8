"""Load and faults: `python -m benchmarks.load`."""
