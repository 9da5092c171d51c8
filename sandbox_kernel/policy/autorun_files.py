"""Names of what the host runs later, unasked. No such list can be complete."""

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
    """In any letter case, since the disk may not tell them apart."""
    return not _FOLDED.isdisjoint(path.casefold().split("/"))


def is_shown_whole(relative: str, unprotect: Sequence[str]) -> bool:
    """Whether `unprotect` lists a credential file, or its folder. Making .git writable does not show its token."""
    name = relative.rpartition("/")[2]
    return is_unprotected(relative, [entry for entry in unprotect if entry in (name, relative) or not _is_hook(entry)])


def _is_hook(path: str) -> bool:
    return path.rpartition("/")[2] in AUTORUN_NAMES


def is_unprotected(relative: str, unprotect: Sequence[str]) -> bool:
    """An entry is a path from the top of the workspace, or a name at any depth."""
    names = relative.split("/")
    return any(entry in names or f"{relative}/".startswith(f"{entry}/") for entry in unprotect)
