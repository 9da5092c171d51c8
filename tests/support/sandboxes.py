"""Helpers for tests that use a sandbox through the SDK."""

import os

import pytest

from sandbox_kernel import Sandbox, SandboxError

SITE = "$(python -c 'import site; print(site.getsitepackages()[0])')"


def sh(box, script):
    result = box.exec(f"set -e\n{script}")
    assert result.exit_code == 0, result
    return result.stdout


def refusal(call=Sandbox.create, *arguments, **options):
    with pytest.raises(SandboxError) as caught:
        call(*arguments, **options)
    assert caught.value.hint
    return caught.value


def files_in(folder):
    """Map each relative path to a file's text, a symlink's target, or None for a folder."""
    return {
        str(path.relative_to(folder)): os.readlink(path)
        if path.is_symlink()
        else path.read_text()
        if path.is_file()
        else None
        for path in folder.rglob("*")
    }
