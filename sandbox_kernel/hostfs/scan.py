"""Measuring a folder. A guest can make the answer incomplete, and nothing worse."""

from collections.abc import Collection

from .disk_use import walk


def disk_use(top: str, skipped: Collection[str], moment: float) -> tuple[int, int]:
    """The bytes on disk below `top`, and how many of them have not changed since `moment`."""
    total = older = 0
    for _, found, size in walk(top, skipped):
        total += size
        older += size if found.st_ctime < moment else 0
    return total, older
