"""What a Python environment holds, and which of that a package index could give to an image."""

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


class _Package(msgspec.Struct):
    name: str
    version: str = ""
    installer: str = ""
    origin: str = ""
    is_in_site: bool = True
    systems: list[str] = []


class _Probed(msgspec.Struct):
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
    """Packages go by their names as an index spells them."""

    python: str
    """Such as 3.12."""
    wanted: dict[str, str] = field(default_factory=dict)
    """Each one's version."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Each one's reason."""
    doubts: dict[str, str] = field(default_factory=dict)
    """For some that are wanted: the reason, should the index have none for Linux."""
    versions: dict[str, str] = field(default_factory=dict)
    """Of all, as they are here."""


def take_inventory(python: str) -> Inventory:
    """Blocks."""
    probed = _probe(python)
    found = Inventory(probed.version)
    for package in probed.packages:
        name = re.sub(r"[-_.]+", "-", package.name).lower()
        if not name or name in found.versions:  # Python imports the first
            continue
        found.versions[name], version = package.version, _VERSION.fullmatch(package.version)
        if not (version and _NAME.fullmatch(name)):
            found.skipped[name] = UNREADABLE
        elif reason := _why_not(name, package):
            found.skipped[name] = reason
        else:
            found.wanted[name] = version[1]  # no public index has the part after a +
            found.doubts |= {name: doubt} if (doubt := _doubt(package)) else {}
    for record in _conda_programs(probed.prefix):
        if record.name not in found.versions:
            found.versions[record.name], found.skipped[record.name] = record.version, CONDA_ONLY
    if len(found.wanted) > MAX_PACKAGES:
        message = printable(f"{python} has {len(found.wanted):,} packages, and an image may get {MAX_PACKAGES:,}.")
        raise SandboxError("too_many", message, "Name a smaller environment with --python or --conda.")
    return found


def _probe(python: str) -> _Probed:
    said = TailBuffer()
    try:
        # From the root folder and with no PYTHONPATH, so that nothing in a workspace is imported.
        done = subprocess.run([python, "-E", "-c", _PROBE.read_text()], cwd="/", capture_output=True, timeout=120)
        said.add(done.stderr)
        return msgspec.json.decode(done.stdout.rstrip().rpartition(b"\n")[2], type=_Probed)
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        message = printable(f"Could not list the packages of {python}: {said.text(lines=2) or error}", keep="\n")
        raise SandboxError("bad_python", message, "It must be Python 3.9 or newer.") from None


def _why_not(name: str, package: _Package) -> str | None:
    if _NOT_FOR_LINUX.fullmatch(name):
        return OTHER_SYSTEM
    if not package.is_in_site:
        return EDITABLE
    if not package.origin or package.installer == "conda":  # whose origin is the folder that it was packed in
        return None
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        origin = json.loads(package.origin)
        if origin.get("dir_info", {}).get("editable"):
            return EDITABLE
        if not origin["url"].startswith("file:"):
            return FROM_URL
    return LOCAL


def _doubt(package: _Package) -> str | None:
    """Many that name only those systems do run on Linux, so they are tried all the same."""
    if package.systems and all("MacOS" in system or "Microsoft" in system for system in package.systems):
        return OTHER_SYSTEM
    return CONDA_ONLY if package.installer == "conda" else None


def _conda_programs(prefix: str) -> Iterator[_CondaRecord]:
    """Those that are no Python package, less the libraries that only came along with another."""
    records = []
    for path in sorted(Path(prefix, "conda-meta").glob("*.json")):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            records.append(msgspec.json.decode(path.read_bytes(), type=_CondaRecord))
    needed = {"python", *(text.partition(" ")[0] for record in records for text in record.depends)}
    for record in records:
        is_pythons = any(".dist-info/" in path or ".egg-info" in path for path in record.files)
        if record.files and not is_pythons and record.name not in needed:
            yield record


_REASONS = {
    "absent": "the package index has no build of this version for Linux",
    "broken": "it failed to build or install",
    "slow": "it took more than 15 minutes to build",
}


class InstallOutcome(msgspec.Struct):
    """As install.py writes it. The packages' own code has run by then, so it is only ever shown."""

    failed: dict[str, str]
    installed: dict[str, str]


def describe(found: Inventory, outcome: InstallOutcome, missing_tools: Sequence[str]) -> list[str]:
    reasons = dict(found.skipped)
    for name, kind in outcome.failed.items():
        if name in found.wanted:
            reasons[name] = (kind == "absent" and found.doubts.get(name)) or _REASONS.get(kind, _REASONS["broken"])
    for name, version in found.wanted.items():
        if name not in reasons and version != found.versions[name]:
            reasons[name] = "a build of its own, which no public index has"
    rows = [(name, "", "the base image lacks it, and has no apt source") for name in missing_tools]
    for name, reason in sorted(reasons.items()):
        instead = f" (the image has {outcome.installed[name]})" if name in outcome.installed else ""
        rows.append((name, found.versions[name], reason + instead))
    lines = [f"Installed {len(found.wanted.keys() - reasons.keys())} packages in the versions that you have."]
    if rows:
        labels = [printable(f"{name} {version}".strip(), 60) for name, version, _ in rows]
        width = max(map(len, labels))
        lines.append(f"Skipped {len(rows)}:")
        lines += [f"  {label:{width}}  {printable(row[2], 200)}" for label, row in zip(labels, rows, strict=True)]
    return lines
