"""Removing what a guest wrote."""

import os
import shutil
import subprocess
from pathlib import Path


def remove_tree(folder: Path) -> None:
    """Follows no link. A guest may have left folders that are unreadable, or deeper than Python can recurse."""
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):
        for command in (["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
            if os.path.lexists(folder):
                subprocess.run([*command, "--", folder], stderr=subprocess.DEVNULL)
