"""Removing what a guest wrote."""

import contextlib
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


def empty_tree(folder: Path) -> None:
    """The folder itself stays, and so does its inode."""
    with contextlib.suppress(FileNotFoundError):
        folder.chmod(folder.stat().st_mode | 0o700)
        for entry in list(os.scandir(folder)):
            remove_tree(Path(entry.path)) if entry.is_dir(follow_symlinks=False) else os.unlink(entry.path)
