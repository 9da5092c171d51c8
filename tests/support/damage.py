"""Ways to damage a SQLite file, lock it, or fill its disk."""

import contextlib
import os
import subprocess

import pytest

PAGE = 4096


def _overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


DAMAGES = {
    "garbage": lambda path: path.write_bytes(b"damaged" * 1000),
    "emptied": lambda path: path.write_bytes(b""),
    "removed": lambda path: path.unlink(),
    "zeroed": lambda path: _overwrite(path, 0, bytes(path.stat().st_size)),
    "first page zeroed": lambda path: _overwrite(path, 0, bytes(PAGE)),
    "other pages zeroed": lambda path: _overwrite(path, PAGE, bytes(path.stat().st_size - PAGE)),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "last bytes cut": lambda path: os.truncate(path, path.stat().st_size - 100),
}


def zero_page_holding(path, text):
    offset = path.read_bytes().index(text)
    _overwrite(path, offset - offset % PAGE, bytes(PAGE))


@contextlib.contextmanager
def locked(path):
    """Have another process hold the file's exclusive lock, as a forgotten `sqlite3` shell would."""
    script = "import sqlite3, sys; (d := sqlite3.connect(sys.argv[1])).execute('BEGIN EXCLUSIVE'); print(); input()"
    with subprocess.Popen(["python", "-uc", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"\n"
        try:
            yield
        finally:
            holder.stdin.write(b"\n")


@contextlib.contextmanager
def small_disk(folder):
    """Mount a tmpfs on the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m,mode=700", "tmpfs", folder]).returncode:
        pytest.skip("only root can mount a small disk")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def remount(folder, option):
    subprocess.run(["mount", "-o", f"remount,{option}", folder], check=True)


def fill(folder):
    """Fill the folder's disk with one file, and return that file."""
    filler = folder / "filler"
    with open(filler, "ab", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(1 << 20))
    return filler
