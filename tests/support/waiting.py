"""Waiting for something that happens in another process."""

import time


def eventually(condition, seconds=10):
    """Poll a condition, and return its first true value. Fail if there is none in time."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(0.05)
    return value
