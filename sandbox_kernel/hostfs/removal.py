"""Remove folders that a guest has written."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path


def remove_tree(folder: Path) -> None:
    """Remove a folder if it exists, without following any symlink.

    A guest may have left folders that are unreadable, or nested deeper than Python can recurse. `rm` removes those.
    """
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):
        for command in (["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
            if os.path.lexists(folder):
                subprocess.run([*command, "--", folder], stderr=subprocess.DEVNULL)


def empty_tree(folder: Path) -> None:
    """Remove everything in a folder. The folder itself stays, with the same inode."""
    with contextlib.suppress(FileNotFoundError):
        folder.chmod(folder.stat().st_mode | 0o700)
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                remove_tree(Path(entry.path))
            else:
                os.unlink(entry.path)
