r"""File names as text that JSON can carry and a person can type, with nothing lost.

A byte that is not UTF-8 is written \x80 to \xff. A backslash that would be read as the start of an escape is \x5c.
Everything else, any other backslash included, stands for itself.
"""

from __future__ import annotations

import re

_TO_ESCAPE = re.compile("[\udc80-\udcff]|" + r"\\(?=x(?:5c|[89a-f][0-9a-f]))")
_ESCAPE = re.compile(rb"\\x(5c|[89a-f][0-9a-f])")


def escape_filename(name: bytes) -> str:
    return _TO_ESCAPE.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", name.decode(errors="surrogateescape"))


def unescape_filename(text: str) -> bytes:
    """Reverse `escape_filename`. The surrogates that `os.fsdecode` makes are accepted too."""
    return _ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), text.encode(errors="surrogateescape"))
