"""Fuzz harnesses for the parsers that we wrote and that a guest can feed. `scripts/fuzz` runs them under atheris.

Each harness is a module with two functions:

- `seeds()` returns valid inputs, made by the code that writes the format.
- `check(data)` feeds any bytes to the parser, and raises if a property does not hold. It returns True if the parser
  accepted the input, so that the ordinary test suite can tell that the seeds are still valid.
"""

TARGETS = ("stream", "zmtp", "sni", "archive")
