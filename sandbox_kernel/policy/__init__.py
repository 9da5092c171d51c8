"""Settings, rules and decisions, as functions of plain values. Nothing here does I/O.

A function that reads a user's text (`parse_*`, `read_*`, and those in `values.py`) raises ValueError with a clause for
the user, such as "it must be a list". Its caller adds the file and the key, and raises SandboxError.
"""
