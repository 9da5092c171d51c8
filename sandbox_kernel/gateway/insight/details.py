"""Making an event's details fit to keep: small, plain, printable, and with no secret in them."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping

from ...egress.scrub import Scrubber
from ...text import printable, wellformed

MAX_TEXT = 500
MAX_ITEMS = 20
MAX_BYTES = 1500
"""Of all the text in one event."""
_LONGEST_FORM = 1000
"""A longer secret is known by its start, since the text may have been cut already."""
_URL_PASSWORD = re.compile(rb"(://)[^/\s@]+@")


class Trimmer:
    """For the events of one sandbox."""

    def __init__(self, secrets: Iterable[bytes]) -> None:
        self._scrubber = Scrubber(form[:_LONGEST_FORM] for form in secrets)
        self._room = 0

    def encode(self, details: Mapping[str, object]) -> str:
        self._room = MAX_BYTES
        kept: dict[str, object] = {}
        for key, value in itertools.islice(details.items(), MAX_ITEMS):
            if isinstance(value, list | tuple):
                kept[key] = items = [self._plain(item) for item in value[:MAX_ITEMS] if self._room > 0]
                if len(items) < len(value):
                    kept[f"{key}_omitted"] = len(value) - len(items)
            else:
                kept[key] = self._plain(value)
        return json.dumps(kept, ensure_ascii=False)

    def _plain(self, value: object) -> object:
        if value is None or (isinstance(value, int | float) and abs(value) < 1 << 63 and math.isfinite(value)):
            return value
        # Before it is cut, or the start of a secret would be left.
        data = self._scrubber.whole(wellformed(str(value)[: MAX_TEXT + _LONGEST_FORM]).encode())
        data = _URL_PASSWORD.sub(lambda found: found[1] + b"*" * (len(found[0]) - 4) + b"@", data)
        shown = printable(data.decode(errors="replace"), MAX_TEXT, keep="\n\t").encode()
        fitting = shown[: max(0, self._room)]
        self._room -= len(fitting)
        return fitting.decode(errors="ignore") + "…" * (fitting != shown)
