"""Helpers for the tests of file operations and transfers."""

import contextlib
import os

import pytest

from sandbox_kernel import SandboxError

ODD_NAMES = [b"a b", b"-rf", b"new\nline", b"caf\xe9", "é☃".encode(), rb"not\xe9", b"\x1b[2J", b"~", b"x" * 255]


@contextlib.contextmanager
def refused(reason, *words):
    with pytest.raises(SandboxError) as caught:
        yield
    assert caught.value.reason == reason, caught.value
    assert caught.value.hint and all(word in str(caught.value) for word in words), caught.value


def contents(top):
    """Map each relative path to a file's bytes, a symlink's target, or None for anything else."""
    return {
        str(path.relative_to(top)): os.readlink(path)
        if path.is_symlink()
        else path.read_bytes()
        if path.is_file()
        else None
        for path in top.rglob("*")
    }


def fill(top, files):
    for name, data in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(data)
    return top
