"""What a kept home folder holds in the place of a link to a shared folder."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from ..text import printable


def blocked_links(layer: Path, links: Mapping[str, str]) -> list[str]:
    """Return a notice for each link that the agent cannot make, because the code has saved files under that name."""
    home = os.path.join(os.path.realpath(layer), "home")
    return [
        printable(
            f"~/{relative} is the sandbox's own, and not your shared one, which is at {target}. "
            f"To have ~/{relative} lead there, rename the sandbox's own, shut the kernel down and start it again."
        )
        for relative, target in links.items()
        if _holds_files(os.path.join(home, relative))
    ]


def _holds_files(path: str) -> bool:
    with contextlib.suppress(OSError):
        if os.path.realpath(path) == path:
            return os.path.isfile(path) or bool(os.listdir(path))
    return False
