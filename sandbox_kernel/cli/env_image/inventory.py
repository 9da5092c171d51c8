"""Listing a Python environment's packages, choosing those that an index can supply, and reporting the differences."""

import contextlib
import json
import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from ...errors import SandboxError
from ...text import TailBuffer, printable
from ...views.formatting import format_table

MAX_PACKAGES = 2000

EDITABLE = "installed as editable, or from a folder on Python's path"
LOCAL = "installed from a file or folder of this machine"
FROM_URL = "installed from a URL or a repository"
OTHER_SYSTEM = "only for macOS or Windows"
CONDA_ONLY = "only conda has it"
UNREADABLE = "its name or version cannot be read"

_PROBE = Path(__file__).with_name("probe.py")
_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,198}[A-Za-z0-9])?")
_VERSION = re.compile(r"(v?[0-9][A-Za-z0-9.!_-]{0,99})(\+[A-Za-z0-9._-]{1,99})?")
# Some of these would install on Linux, and do nothing there.
_NOT_FOR_LINUX = re.compile(r"appnope|pyobjc(-.*)?|py(pi)?win32|pywinpty|tensorflow-(macos|metal)|mlx-metal")

_REASONS = {
    "absent": "the package index has no build of this version for Linux",
    "broken": "it failed to build or install",
    "slow": "it took more than 15 minutes to build",
}


class _Package(msgspec.Struct):
    name: str
    version: str = ""
    installer: str = ""
    origin: str = ""
    is_in_site: bool = True
    systems: list[str] = []


class _ProbeResult(msgspec.Struct):
    version: str
    prefix: str
    packages: list[_Package]


class _CondaRecord(msgspec.Struct):
    name: str
    version: str = ""
    depends: list[str] = []
    files: list[str] = []


@dataclass
class Inventory:
    """The packages of an environment, by their normalised names."""

    python: str
    """The Python version, such as 3.12."""
    wanted: dict[str, str] = field(default_factory=dict)
    """The version of each package to install."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each package that is left out."""
    doubts: dict[str, str] = field(default_factory=dict)
    """For some of the packages to install: the reason to report if the index has no build for Linux."""
    versions: dict[str, str] = field(default_factory=dict)
    """The version of every package, as it is on the host."""


def take_inventory(python: str) -> Inventory:
    """List the packages of a Python. This blocks; call it in a thread."""
    probed = _probe(python)
    inventory = Inventory(probed.version)
    for package in probed.packages:
        name = re.sub(r"[-_.]+", "-", package.name).lower()
        if not name or name in inventory.versions:  # Python imports the first
            continue
        inventory.versions[name] = package.version
        version = _VERSION.fullmatch(package.version)
        if not (version and _NAME.fullmatch(name)):
            inventory.skipped[name] = UNREADABLE
        elif reason := _skip_reason(name, package):
            inventory.skipped[name] = reason
        else:
            inventory.wanted[name] = version[1]  # no public index has the part after a +
            if reason := _likely_failure(package):
                inventory.doubts[name] = reason
    for record in _conda_programs(probed.prefix):
        if record.name not in inventory.versions:
            inventory.versions[record.name] = record.version
            inventory.skipped[record.name] = CONDA_ONLY
    if len(inventory.wanted) > MAX_PACKAGES:
        message = printable(f"{python} has {len(inventory.wanted):,} packages, and an image may get {MAX_PACKAGES:,}.")
        raise SandboxError("too_many", message, "Name a smaller environment with --python or --conda.")
    return inventory


def _probe(python: str) -> _ProbeResult:
    stderr = TailBuffer()
    try:
        # From the root folder and with no PYTHONPATH, so that nothing in a workspace is imported.
        process = subprocess.run([python, "-E", "-c", _PROBE.read_text()], cwd="/", capture_output=True, timeout=120)
        stderr.add(process.stderr)
        return msgspec.json.decode(process.stdout.rstrip().rpartition(b"\n")[2], type=_ProbeResult)
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        message = printable(f"Could not list the packages of {python}: {stderr.text(lines=2) or error}", keep="\n")
        raise SandboxError("bad_python", message, "It must be Python 3.9 or newer.") from None


def _skip_reason(name: str, package: _Package) -> str | None:
    if _NOT_FOR_LINUX.fullmatch(name):
        return OTHER_SYSTEM
    if not package.is_in_site:
        return EDITABLE
    if not package.origin or package.installer == "conda":  # conda records its build folder as the origin
        return None
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        origin = json.loads(package.origin)
        if origin.get("dir_info", {}).get("editable"):
            return EDITABLE
        if not origin["url"].startswith("file:"):
            return FROM_URL
    return LOCAL


def _likely_failure(package: _Package) -> str | None:
    """Return why the package may have no Linux build.

    Many packages that name only macOS or Windows do run on Linux, so they are still tried.
    """
    if package.systems and all("MacOS" in system or "Microsoft" in system for system in package.systems):
        return OTHER_SYSTEM
    return CONDA_ONLY if package.installer == "conda" else None


def _conda_programs(prefix: str) -> Iterator[_CondaRecord]:
    """Yield the conda packages that are not Python packages, except those that another package requires."""
    records = []
    for path in sorted(Path(prefix, "conda-meta").glob("*.json")):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            records.append(msgspec.json.decode(path.read_bytes(), type=_CondaRecord))
    needed = {"python", *(text.partition(" ")[0] for record in records for text in record.depends)}
    for record in records:
        is_python_package = any(".dist-info/" in path or ".egg-info" in path for path in record.files)
        if record.files and not is_python_package and record.name not in needed:
            yield record


class InstallOutcome(msgspec.Struct):
    """What install.py wrote. The packages' own code had run by then, so it is only displayed, never acted on."""

    failed: dict[str, str]
    installed: dict[str, str]


def describe(inventory: Inventory, outcome: InstallOutcome, missing_tools: Sequence[str]) -> list[str]:
    """Return lines that tell the user how the image differs from the environment."""
    reasons = dict(inventory.skipped)
    for name, kind in outcome.failed.items():
        if name in inventory.wanted:
            doubt = inventory.doubts.get(name) if kind == "absent" else None
            reasons[name] = doubt or _REASONS.get(kind, _REASONS["broken"])
    for name, version in inventory.wanted.items():
        if name not in reasons and version != inventory.versions[name]:
            reasons[name] = "a build of its own, which no public index has"
    rows = [(name, "", "the base image lacks it, and has no apt source") for name in missing_tools]
    for name, reason in sorted(reasons.items()):
        instead = f" (the image has {outcome.installed[name]})" if name in outcome.installed else ""
        rows.append((name, inventory.versions[name], reason + instead))
    lines = [f"Installed {len(inventory.wanted.keys() - reasons.keys())} packages in the versions that you have."]
    if rows:
        table = [("", printable(f"{name} {version}".strip(), 60), printable(why, 200)) for name, version, why in rows]
        lines += [f"Skipped {len(rows)}:", *format_table(table).splitlines()]
    return lines
