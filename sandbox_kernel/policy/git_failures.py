"""What to do about a Git command that failed, going by its own words."""

import re
import shlex
from collections.abc import Sequence

from . import git

UNPROTECT = (
    "Git tried to change a file that is read-only here. `status` lists the protected ones, "
    "and `unprotect` in sandbox.toml makes one writable."
)

_REFUSED = r"could not read (Username|Password)|Authentication failed|returned error: 40[13]"
_KNOWN = (
    (r"^(nothing|no changes)( added)? to commit", "nothing_to_commit", "Change a file first."),
    (
        r"^CONFLICT |unmerged files|resolve your current index",
        "git_conflict",
        "Edit those files and commit, or undo it with `exec git merge --abort`. For a rebase, see `git status`.",
    ),
    (r"\[rejected\]", "git_conflict", "The remote has commits that you lack. Pull, and push again."),
    (r"would be overwritten|You have unstaged changes", "git_conflict", "Commit your changes first."),
    (r"transport '.*' not allowed", "git_failed", "Give the remote an https address: `exec git remote set-url …`."),
    (r"already exists and is not an empty", "git_failed", "Give another `path`, or pull in the one that is there."),
    (r"a branch named .* already exists", "git_failed", "Leave out `create` to switch to it."),
    (r"invalid reference", "git_failed", "Pull to get new branches, or use `create` to make it."),
    (r"did not specify\s+a branch|not currently on a branch", "git_failed", "Name the remote's `branch`."),
)


def explain(output: str, state: str, if_refused: str) -> tuple[str, str]:
    """Return an error reason and a hint for a failed Git command, from its output and the state of its run."""
    if state != "exited":
        reason = "timed_out" if state == "timed out" else "git_failed"
        return reason, "It may have left a part of a clone, or a .lock file. Remove that, and allow a longer `timeout`."
    output = output[-20_000:]
    if met_protection(output):
        return "protected", UNPROTECT
    if re.search(_REFUSED, output):
        return "git_login_failed", if_refused
    found = ((reason, hint) for words, reason, hint in _KNOWN if re.search(words, output, re.MULTILINE | re.IGNORECASE))
    return next(found, ("git_failed", "Correct that, and try again."))


def met_protection(output: str) -> bool:
    """Return True if Git's output shows that it tried to change a read-only file."""
    return "Read-only file system" in output or "Device or resource busy" in output


def how_to_log_in(address: str, used: str | None, fitting: Sequence[str], sandbox: str) -> str:
    """Return the hint for a refused login. `used` is the secret that was sent, and `fitting` those for that host."""
    if used:
        return f"The host refused the secret {used}. Check that its token is valid, and may do that."
    if fitting:
        return f"Several secrets are for that host. Name one as `secret`: {', '.join(fitting)}."
    try:
        server = git.endpoint(address) if address.startswith("https://") else None
    except ValueError:
        server = None
    if server is None:
        return "A token goes only to an https address."
    words = ["jupyter", "sandbox", "secrets", "set", sandbox, "GIT_TOKEN", f"--host={str(server).removesuffix(':443')}"]
    return f"If the address is right, it needs a token. To add one, run `{shlex.join(words)}` in a terminal."
