"""`conda`, `mamba` and `micromamba` in a sandbox: the real one, aimed at the layer. Run as a module, with its name."""

from __future__ import annotations

import fcntl
import os
import shutil
import signal
import subprocess
import sys

from ..wire import records
from .lending import Loan, image_environment

_CACHE = f"{records.CONDA_PREFIX}-cache"
_CHANGING = ("install", "update", "upgrade", "remove", "uninstall")
_ABOUT_A_PREFIX = (*_CHANGING, "list", "export", "env", "repoquery")
_SETTINGS = {
    "CONDA_PREFIX": records.CONDA_PREFIX,
    "MAMBA_ROOT_PREFIX": _CACHE,
    **dict.fromkeys(("CONDA_ALWAYS_YES", "MAMBA_ALWAYS_YES"), "true"),
    **dict.fromkeys(("CONDA_ADD_PIP_AS_PYTHON_DEPENDENCY", "MAMBA_ADD_PIP_AS_PYTHON_DEPENDENCY"), "false"),
    "CONDA_AGGRESSIVE_UPDATE_PACKAGES": "",
    "CONDA_NOTIFY_OUTDATED_CONDA": "false",
}


def real_tool(wanted: str) -> str | None:
    """Any of them will do, since they take the same commands."""
    path = ":".join(folder for folder in os.get_exec_path() if folder != records.SCRIPTS)
    named = [os.environ.get(name, "") for name in ("CONDA_EXE", "MAMBA_EXE")]
    for name in (wanted, *records.CONDAS):
        found = next((tool for tool in named if os.path.basename(tool) == name), name)
        if tool := shutil.which(found, path=path):
            return tool
    return shutil.which(named[1]) if named[1] else None


def for_the_layer(arguments: list[str], image: str | None) -> list[str]:
    """Without an option that names the kernel's own environment, as in `--prefix {sys.prefix}`."""
    prefixes, names = (sys.prefix, image), (os.environ.get("CONDA_DEFAULT_ENV"),)
    meant = {"-p": prefixes, "--prefix": prefixes, "-n": names, "--name": names}
    kept: list[str] = []
    for word in arguments:
        option, _, value = word.partition("=")
        if kept and word in meant.get(kept[-1], ()):
            kept.pop()
        elif value not in meant.get(option, ()):
            kept.append(word)
    return kept


def main(wanted: str, arguments: list[str]) -> int:
    if not (tool := real_tool(wanted)):
        _say("No conda was found for this kernel. Use `%pip install`, or `%sandbox install conda`.")
        return 127
    command, image = next((word for word in arguments if not word.startswith("-")), ""), image_environment()
    argv, env = (
        [tool, *for_the_layer(arguments, image)],
        {"CONDA_PKGS_DIRS": f"{_CACHE}/pkgs", **os.environ, **_SETTINGS},
    )
    env.pop("CONDA_DEFAULT_ENV", None)
    if command not in _ABOUT_A_PREFIX:
        os.execve(tool, [tool, *arguments], env)
    os.makedirs(f"{_CACHE}/tmp", exist_ok=True)
    signal.signal(signal.SIGINT, lambda *_: None)  # the manager gets it too, and undoes its work
    with open(f"{_CACHE}/turn", "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        loan = Loan(image, records.CONDA_PREFIX)
        try:
            loan.begin()
            status = subprocess.call(argv, env={**env, "TMPDIR": f"{_CACHE}/tmp"})  # /tmp counts as memory
        finally:
            loan.end()
            shutil.rmtree(f"{_CACHE}/tmp", ignore_errors=True)
        if kept := [name for name in loan.absent() if name in arguments]:
            _say(f"{image} is read-only, so its own {' and '.join(kept)} can still be used.")
    if status and command in _CHANGING and "CONDARC" not in env:
        _say('If it could not reach its channels: add "@conda" to allow_net in sandbox.toml.')
    return status if status >= 0 else 128 - status


def _say(text: str) -> None:
    print(f"[sandbox] {text}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
