"""The names of autorun files: files that programs on the host run without being asked, such as Git's hooks.

A sandbox that could write one could run code outside itself. No such list can be complete.
"""

from collections.abc import Sequence

AUTORUN_NAMES = frozenset(
    {
        *(".git", ".hg", ".githooks", ".husky", ".pre-commit-config.yaml", "lefthook.yml"),
        *(".envrc", ".autoenv", ".mise.toml", "mise.toml", ".bashrc", ".bash_profile", ".profile", ".zshrc"),
        *(".vscode", ".idea", ".zed", ".devcontainer", ".exrc", ".nvim.lua", ".dir-locals.el"),
        *(".claude", ".codex", ".cursor", ".gemini", ".mcp.json"),
        *(".Rprofile", ".gdbinit", ".pdbrc", ".jupytext.py", "ipykernel_launcher.py", "ipykernel_launcher"),
    }
)
ENVIRONMENT_MARKS = frozenset({"pyvenv.cfg", "conda-meta"})
"""A folder that holds one of these is a Python environment."""

_FOLDED = frozenset(name.casefold() for name in AUTORUN_NAMES | ENVIRONMENT_MARKS)


def is_in_autorun_file(path: str) -> bool:
    """Return True if any part of a path names an autorun file or marks a Python environment.

    Letter case is ignored, since the file system may ignore it too.
    """
    return not _FOLDED.isdisjoint(path.casefold().split("/"))


def is_shown_whole(relative: str, unprotect: Sequence[str]) -> bool:
    """Return True if `unprotect` lists a credential file or its folder, so that the file is not masked.

    An autorun folder does not count: making .git writable does not reveal the token in its config.
    """
    name = relative.rpartition("/")[2]
    return is_unprotected(
        relative, [entry for entry in unprotect if entry in (name, relative) or not _is_autorun_file(entry)]
    )


def _is_autorun_file(path: str) -> bool:
    return path.rpartition("/")[2] in AUTORUN_NAMES


def is_unprotected(relative: str, unprotect: Sequence[str]) -> bool:
    """Return True if `unprotect` covers a path. An entry is a path from the workspace's top, or a name at any depth."""
    names = relative.split("/")
    return any(entry in names or f"{relative}/".startswith(f"{entry}/") for entry in unprotect)
