"""The Git commands that run in the guest, and the explanations of their failures.

A caller's text is only ever an argument, and never an option. The functions that check such text raise ValueError with
a message for the user, which never quotes a URL that may hold a token.
"""

import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from ...policy.hosts import Endpoint, parse_host
from ...policy.secrets import SecretScope
from ...text import quoted

TOKEN_VARIABLE = "SANDBOX_GIT_TOKEN"
"""The environment variable that holds the secret's placeholder, for one command."""
SECRET_KEY = "sandbox.secret"
"""The key in a clone's Git config that names the secret it was cloned with."""
VARIABLES = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "GIT_EDITOR": "true",
    "GIT_ALLOW_PROTOCOL": "https:http:file",
    "GIT_LITERAL_PATHSPECS": "1",
    "LC_ALL": "C",  # `explain` recognises Git's errors by their English text
}

_MAX_USER = 25
"""The longest user name in a URL. The tokens of the large Git hosts are all longer."""
_AS_SECRET = "Leave it out, and give the sandbox the token as a secret for that host: see `jupyter sandbox secrets set`"
# The empty helper turns off all other credential helpers, since one of them might store the token.
_LOG_IN = (
    *("-c", "credential.helper="),
    *("-c", f'credential.helper=!f() {{ [ "$1" != get ] || echo "password=${TOKEN_VARIABLE}"; }}; f'),
    *("-c", "credential.username=x-access-token"),
)
_IDENTITY = """\
git config user.name >/dev/null || : "${GIT_AUTHOR_NAME:=Sandbox}" "${GIT_COMMITTER_NAME:=Sandbox}"
git config user.email >/dev/null ||
  : "${GIT_AUTHOR_EMAIL:=${EMAIL:-sandbox@localhost}}" "${GIT_COMMITTER_EMAIL:=${EMAIL:-sandbox@localhost}}"
export GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_COMMITTER_NAME GIT_COMMITTER_EMAIL
"""
# The commit message comes on stdin. With no files, "--" alone means all that is staged.
_COMMIT = 'git add --all -- "$@" </dev/null && exec git commit --cleanup=whitespace --file=- -- "$@"'
# A shallow clone tracks only one branch, so another must be fetched first. "$@" is git with its login options.
_SWITCH = """\
if [ "$(git rev-parse --is-shallow-repository)" = true ] && ! git rev-parse --quiet --verify "$0" >/dev/null; then
  "$@" fetch --depth=1 origin "+refs/heads/$0:refs/remotes/origin/$0" && git remote set-branches --add origin "$0"
fi
exec "$@" checkout "$0" --
"""
_DESCRIBE = f"""\
cd -- "$0" && top=$(git rev-parse --show-toplevel) && store=$(git rev-parse --absolute-git-dir) || exit
branch=${{1:-$(git symbolic-ref --quiet --short HEAD)}}
printf '%s\\0' "$top" "$store" "$([ -w "$store" ] && echo yes)" "$branch" \\
  "$(git rev-parse --quiet --verify "${{1:+refs/heads/}}${{1:-HEAD}}")" \\
  "$(git config "branch.$branch.remote")" "$(git config {SECRET_KEY})"
"""
_REAL_PATH = 'git --version >/dev/null || exit; readlink -m -- "$0" 2>/dev/null || echo "$0"'


class State(NamedTuple):
    """The values that the `describe` command prints, each followed by a NUL. A missing value is empty."""

    top: str
    store: str
    """The repository's .git folder."""
    is_writable: str
    branch: str
    commit: str
    remote: str
    secret: str


def url(text: str) -> str:
    """Check a repository's address: an http(s) URL with no credentials, or a folder."""
    if not text.strip() or not text.isprintable() or text.startswith("-"):
        raise ValueError("it is empty, begins with a hyphen, or has a control character")
    if not re.match(r"[^/]*:", text):
        return text
    if not text.startswith(("https://", "http://", "file:///")):
        raise ValueError("only https, http and folders work in a sandbox. Use the repository's https:// address")
    try:
        parts = urlsplit(text)
        endpoint(text)
    except ValueError:
        raise ValueError(f"its host or port is malformed. It may have a password in it. {_AS_SECRET}") from None
    # A password with a slash in it ends the host's part early.
    if re.search(r"^https?://[^/]*:.*@", text) or len(parts.username or "") > _MAX_USER:
        raise ValueError(f"it has a password or a token in it, which Git would store. {_AS_SECRET}")
    if parts.query or parts.fragment:
        raise ValueError(f"it has a ? or a #, which may start a token. {_AS_SECRET}")
    return text


def endpoint(address: str) -> Endpoint | None:
    """Return the host and port of a repository's URL, or None for a folder."""
    parts = urlsplit(address)
    if parts.scheme not in ("https", "http"):
        return None
    host = parts.hostname or ""
    default_port = 443 if parts.scheme == "https" else 80
    return Endpoint(parse_host(f"[{host}]" if ":" in host else host), parts.port or default_port)


def _https_server(address: str) -> Endpoint | None:
    """Return the host and port of a well-formed https URL. A token goes to no other address."""
    try:
        return endpoint(address) if address.startswith("https://") else None
    except ValueError:
        return None


def folder_for(address: str) -> str:
    """Return the name of the folder that Git would clone an address into."""
    name = posixpath.basename(address.rstrip("/").removesuffix("/.git")).removesuffix(".git")
    if name in ("", ".", "..") or re.fullmatch(r"https?://[^/]*/*", address):
        raise ValueError("it names no repository")
    return name


def ref(text: str) -> str:
    """Check a branch's or tag's name by the rules of git-check-ref-format. A leading + would force a push."""
    wrong = r"^$|^[-+]|^@$|[ ~^:?*\[\\]|\.\.|@\{|//|(^|/)\.|\.lock(/|$)|^/|[/.]$"
    if re.search(wrong, text) or not text.isprintable() or len(text) > 255:
        raise ValueError(f"{quoted(text)} is not a name that Git allows")
    return text


def author(text: str) -> dict[str, str]:
    """Turn "Name <address>" into Git's environment variables for the author and the committer."""
    found = re.fullmatch(r"\s*([^<>]*[^<>\s])\s*<([^<>\s]+)>\s*", text)
    if not found or not text.isprintable():
        raise ValueError(f"{quoted(text)} is not a name and an address, such as Ada <ada@example.org>")
    parts = {"NAME": found[1], "EMAIL": found[2]}
    return {f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in parts.items()}


def secrets_for(address: str, scopes: Mapping[str, SecretScope]) -> list[str]:
    """List the names of the secrets that the gateway would send to a repository."""
    if (server := _https_server(address)) is None:
        return []
    path = f"{urlsplit(address).path.rstrip('/')}/info/refs"
    return sorted(name for name, scope in scopes.items() if scope.is_for(server) and scope.permits({"GET"}, path))


def describe(folder: str, branch: str | None) -> list[str]:
    """Return the command that prints a repository's `State`, for `branch` or else the current branch."""
    return ["/bin/sh", "-c", _DESCRIBE, folder, branch or ""]


def real_path(path: str) -> list[str]:
    """Return the command that prints a path with its symlinks resolved. It fails if Git is not installed."""
    return ["/bin/sh", "-c", _REAL_PATH, path]


def address_of(remote: str, to_push: bool) -> list[str]:
    """Return the command that prints a remote's URL."""
    options = ["--push"] if to_push else []
    return _git(["remote", "get-url", *options, "--", remote], with_login=False)


def clone(
    address: str, folder: str, branch: str | None, shallow: bool, secret: str | None, with_login: bool
) -> list[str]:
    options = []
    if branch:
        options.append(f"--branch={branch}")
    if shallow:
        options += ["--depth=1", "--no-local"]
    if secret:
        options.append(f"--config={SECRET_KEY}={secret}")
    return _git(["clone", *options, "--", address, folder], with_login)


def checkout(branch: str, create: bool, with_login: bool) -> list[str]:
    if create:
        return _git(["checkout", "-b", branch, "--"], with_login=False)
    return ["/bin/sh", "-c", _SWITCH, branch, "git", *(_LOG_IN if with_login else ())]


def pull(remote: str, branch: str | None, rebase: bool, with_login: bool) -> list[str]:
    return _git(["pull", "--rebase" if rebase else "--no-rebase", "--", remote, *filter(None, [branch])], with_login)


def push(remote: str, branch: str, with_login: bool) -> list[str]:
    return _git(["push", "--set-upstream", "--", remote, f"refs/heads/{branch}:refs/heads/{branch}"], with_login)


def commit(files: Sequence[str]) -> list[str]:
    return ["/bin/sh", "-c", _IDENTITY + _COMMIT, "git", *files]


def _git(arguments: Sequence[str], with_login: bool) -> list[str]:
    """Return a command that runs Git with a fallback identity, since even a pull may commit."""
    return ["/bin/sh", "-c", f'{_IDENTITY}exec git "$@"', "git", *(_LOG_IN if with_login else ()), *arguments]


UNPROTECT = (
    "Git tried to change a file that is read-only here. `status` lists the protected ones, "
    "and `unprotect` in sandbox.toml makes one writable."
)

_LOGIN_REFUSED = r"could not read (Username|Password)|Authentication failed|returned error: 40[13]"
_KNOWN_FAILURES = (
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
    if hit_protected_file(output):
        return "protected", UNPROTECT
    if re.search(_LOGIN_REFUSED, output):
        return "git_login_failed", if_refused
    for words, reason, hint in _KNOWN_FAILURES:
        if re.search(words, output, re.MULTILINE | re.IGNORECASE):
            return reason, hint
    return "git_failed", "Correct that, and try again."


def hit_protected_file(output: str) -> bool:
    """Return True if Git's output shows that it tried to change a read-only file."""
    return "Read-only file system" in output or "Device or resource busy" in output


def how_to_log_in(address: str, used: str | None, matching: Sequence[str], sandbox: str) -> str:
    """Return the hint for a refused login. `used` is the secret that was sent, and `matching` those for that host."""
    if used:
        return f"The host refused the secret {used}. Check that its token is valid, and may do that."
    if matching:
        return f"Several secrets are for that host. Name one as `secret`: {', '.join(matching)}."
    if (server := _https_server(address)) is None:
        return "A token goes only to an https address."
    words = ["jupyter", "sandbox", "secrets", "set", sandbox, "GIT_TOKEN", f"--host={str(server).removesuffix(':443')}"]
    return f"If the address is right, it needs a token. To add one, run `{shlex.join(words)}` in a terminal."
