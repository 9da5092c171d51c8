"""The commands that install packages, either into a sandbox's layer or in a box that builds an image."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..text import quoted
from .folders import LAYER

_ENVIRONMENT = f"{LAYER}/env"
NPM_PREFIX = f"{LAYER}/npm"
CONDA_PREFIX = f"{LAYER}/conda"
PROGRAMS = (f"{NPM_PREFIX}/node_modules/.bin", f"{CONDA_PREFIX}/bin")
"""The folders where npm and conda put programs. pip and cargo put theirs in the Python environment."""

_CONDAS = ("micromamba", "mamba", "conda")
_PYTHON = f"{_ENVIRONMENT}/bin/python"
# Temporary files stay out of /tmp, which counts as memory. The next install removes what a killed one left.
_SCRATCH = f"""\
export TMPDIR={LAYER}/installing
rm -rf $TMPDIR; mkdir $TMPDIR || exit
trap 'rm -rf $TMPDIR' EXIT
"""
# An environment that uv made has no pip. -I keeps a pip.py in the workspace from being run instead.
_PIP = f"""\
python={_PYTHON}
if ! $python -I -c 'import pip' 2>/dev/null; then
  if command -v uv >/dev/null; then uv pip install --python $python -- "$@"; exit; fi
  $python -I -m ensurepip >/dev/null || exit
fi
$python -I -m pip install --no-input --disable-pip-version-check --progress-bar off -- "$@"
"""
# Node falls back to ~/.node_modules for a package that no folder above the script has.
_NPM = f"""\
mkdir -p {NPM_PREFIX} || exit
[ -L "$HOME/.node_modules" ] || ln -sT {NPM_PREFIX}/node_modules "$HOME/.node_modules"
npm install --prefix {NPM_PREFIX} --no-global --install-links --no-audit --no-fund --no-update-notifier -- "$@"
"""
_CARGO = f'cargo install --root {_ENVIRONMENT} -- "$@"\n'
_CONDA = f'{_PYTHON} -I -m _sandbox_guest.guest.conda {_CONDAS[0]} install "$@"\n'
# Without --no-remove, a package that conflicts with Python would take it away.
_APT = """\
export DEBIAN_FRONTEND=noninteractive
mkdir -p /var/lib/apt/lists/partial
options="-o Dpkg::Use-Pty=0 -o APT::Cmd::Pattern-Only=1 -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache="
apt-get update -q $options
apt-get install -q --yes --no-install-recommends --no-remove $options -- "$@" || exit
apt-get clean
rm -rf /var/lib/apt/lists/*
"""
# Before version 3, apk does not read APK_CONFIG.
_APK = 'apk add --no-cache ${APK_CONFIG:+--repositories-file "${APK_CONFIG%/*}/repositories"} -- "$@"\n'


@dataclass(frozen=True)
class Manager:
    """How to run one package manager."""

    script: str
    tools: tuple[str, ...]
    """The programs that can do the install. One of them must exist."""
    how_to_get: str
    """The hint for when none of them exists."""
    variables: tuple[str, ...]
    """The prefixes of the environment variables that can point the manager at another index."""


MANAGERS = {
    "pip": Manager(_PIP, (_PYTHON,), "Reset the sandbox.", ("PIP_", "UV_")),
    "npm": Manager(
        _NPM,
        ("npm",),
        "Install Node.js in /usr, share it with `jupyter sandbox mount FOLDER`, or run `install conda nodejs`.",
        ("NPM_CONFIG_",),
    ),
    "cargo": Manager(
        _CARGO,
        ("cargo",),
        "Share a toolchain with `jupyter sandbox mount $(rustc --print sysroot)`, or run `install conda rust`.",
        ("CARGO_",),
    ),
    "conda": Manager(
        _CONDA,
        _CONDAS,
        "Share conda's base folder, or the micromamba program, with `jupyter sandbox mount PATH`.",
        ("CONDA", "MAMBA"),
    ),
}
SYSTEM_MANAGERS = {
    "apt": Manager(_APT, ("apt-get",), "That is for Debian and Ubuntu. On Alpine, use `install apk`.", ()),
    "apk": Manager(_APK, ("apk",), "That is for Alpine. On Debian and Ubuntu, use `install apt`.", ()),
}
TOOLS = frozenset(tool for manager in MANAGERS.values() for tool in manager.tools)


def package(text: str) -> str:
    """Check one package argument. It may be neither an option nor a URL with a login."""
    name = text.strip()
    if not name:
        raise ValueError("one is empty")
    if re.search(r"://[^/\s]*@", name.replace("ssh://git@", "ssh://")):
        raise ValueError("a URL has a login in it, which would be kept in the history. Put that in a secret")
    if name.startswith("-"):
        raise ValueError(f"{quoted(name)} is an option. To give a manager options, run it with `exec`")
    if not name.isprintable():
        raise ValueError(f"{quoted(name)} has a control character")
    return name


def system_package(text: str) -> str:
    """Check a package for apt or apk. Root installs it, so it must be a plain name: no file, URL or pattern."""
    name = package(text)
    pattern = r"\w[\w+.:@-]*([<>=~]{1,2}\w[\w+.:~-]*|/\w[\w.-]*)?"
    if len(name) > 200 or not re.fullmatch(pattern, name, re.ASCII) or name.endswith(("-", ".deb", ".apk")):
        raise ValueError(f"{quoted(name)} is not a package's name, such as curl or curl=7.88.1-10")
    return name


def install(manager: str, packages: Sequence[str]) -> list[str]:
    """Return the command that installs packages into the sandbox's layer."""
    return ["/bin/sh", "-c", _SCRATCH + MANAGERS[manager].script, manager, *packages]


def install_in_builder(manager: str, packages: Sequence[str]) -> list[str]:
    """Return the command that installs system packages in a box that builds an image.

    It always appends a line to a log. So even an install that changes nothing shows that the engine sees the writes.
    """
    note = 'mkdir -p /var/log && echo "$0 $*" >>/var/log/sandbox-installs.log || exit\n'
    return ["/bin/sh", "-c", note + SYSTEM_MANAGERS[manager].script, manager, *packages]


def may_do_without_preset(manager: str, packages: Iterable[str], variables: Iterable[str]) -> bool:
    """Return True if an install may not need its preset: a package is a path or URL, or a variable names an index."""
    has_location = any(re.search(r"^[./]|://|^file:|\.(whl|tgz|tar\.gz|zip)$", name) for name in packages)
    return has_location or any(name.upper().startswith(MANAGERS[manager].variables) for name in variables)
