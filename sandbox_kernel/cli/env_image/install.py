"""A build step that installs the packages in wanted.json, and writes the result for each to outcome.json.

The image's Python runs this file, and may be as old as 3.9. The step fails only if the package index cannot be reached
or ipykernel cannot be installed.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

_BATCH = 40
_SOURCE_BUILD_SECONDS = 900
"""How long one package may take to build from source."""
_INDEX_UNREACHABLE = re.compile(r"Could not fetch URL (?!.*404 Client Error).*|No module named.*")
_PIP = {
    "PIP_BREAK_SYSTEM_PACKAGES": "1",
    "PIP_ROOT_USER_ACTION": "ignore",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_INPUT": "1",
}


def pip(*arguments: str, seconds: float | None = None) -> tuple[int | None, str]:
    """Run pip. Return its exit status (None after a timeout) and the end of its output."""
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, "-m", "pip", *arguments]
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        try:
            status: int | None = process.wait(seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            status = None
        output.seek(max(0, output.seek(0, os.SEEK_END) - (1 << 20)))
        return status, output.read().decode(errors="replace")


def install_wheels(pins: list[str]) -> list[str]:
    """Install packages from wheels, and return those that could not be.

    pip installs all or nothing. So a group that fails without naming a package is split in two and tried again.
    """
    if not pins:
        return []
    status, output = pip("install", "--no-deps", "--only-binary=:all:", "--", *pins)
    if status == 0:
        return []
    if absent := [pin for pin in pins if _is_absent(pin, output)]:
        return [*absent, *install_wheels([pin for pin in pins if pin not in absent])]
    half = len(pins) // 2
    return [*install_wheels(pins[:half]), *install_wheels(pins[half:])] if half else pins


def install_source(pin: str) -> str | None:
    """Install a package from source. Return the kind of failure, or None."""
    print(f"Looking for the source of {pin}, which has no wheel", flush=True)
    status, output = pip("install", "--no-deps", "--", pin, seconds=_SOURCE_BUILD_SECONDS)
    if status == 0:
        return None
    if _is_absent(pin, output):
        return "absent"
    print(*output.strip().splitlines()[-15:], sep="\n", flush=True)
    return "slow" if status is None else "broken"


def _is_absent(pin: str, output: str) -> bool:
    return f"no matching distribution found for {pin}\n".lower() in output.lower()


def install_missing_dependencies(barred: set[str], constraints: str) -> None:
    """Install dependencies that only Linux needs, or that failed in the user's version.

    Names in `barred` are skipped. They are the user's own packages, and on an index the same name may be a stranger's.
    """
    requirements = set()
    for dependent, name in re.findall(r"(?m)^(\S+) \S+ requires (\S+), which is not installed", pip("check")[1]):
        with contextlib.suppress(metadata.PackageNotFoundError):
            if normalized(name) not in barred:
                requirements |= {
                    text for text in metadata.requires(dependent) or () if _is_plain_requirement(text, name)
                }
    for requirement in sorted(requirements):
        print(f"Installing {requirement.partition(';')[0]}, which another package needs", flush=True)
        pip("install", "--constraint", constraints, "--", requirement, seconds=_SOURCE_BUILD_SECONDS)


def _is_plain_requirement(text: str, name: str) -> bool:
    """Return True if `text` requires the package `name` from an index, and not just for an extra."""
    required = re.split(r"[^\w.-]", text)[0]
    return normalized(required) == normalized(name) and "@" not in text and "extra" not in text[len(name) :]


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def installed() -> dict[str, str]:
    found = (each.metadata for each in reversed(list(metadata.distributions())))
    return {normalized(fields["Name"]): fields["Version"] for fields in found if fields and fields["Name"]}


def has_ipykernel() -> bool:
    return subprocess.run([sys.executable, "-c", "import ipykernel.kernelapp"], capture_output=True).returncode == 0


def main() -> None:
    folder = Path(__file__).parent
    request = json.loads((folder / "wanted.json").read_text())
    pins = {f"{name}=={version}": name for name, version in sorted(request["wanted"].items())}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(_PIP, PIP_CACHE_DIR=scratch)
        # Check the index first. If it were unreachable, every package would be reported as absent from it.
        status, output = pip("download", "-vv", "--no-deps", "--dest", scratch, "ipykernel")
        cause = _INDEX_UNREACHABLE.search(output)
        if status != 0 and (cause or not has_ipykernel()):
            sys.exit(f"{cause[0] if cause else output[-2000:].strip()}\npip cannot reach the package index.")
        failed = {}
        for start in range(0, len(pins), _BATCH):
            batch = list(pins)[start : start + _BATCH]
            print(f"Installing packages {start + 1} to {start + len(batch)} of {len(pins)}", flush=True)
            for pin in install_wheels(batch):
                if failure := install_source(pin):
                    failed[pins[pin]] = failure
        constraints = f"{scratch}/kept"
        Path(constraints).write_text("".join(f"{pin}\n" for pin in pins if pins[pin] not in failed))
        install_missing_dependencies(set(request["barred"]), constraints)
        for options in (["--constraint", constraints], ["--upgrade"]):
            if not has_ipykernel():
                print("Installing ipykernel", flush=True)
                output = pip("install", *options, "ipykernel")[1]
    if not has_ipykernel():
        sys.exit(f"{output.strip()}\nipykernel could not be installed.")
    (folder / "outcome.json").write_text(json.dumps({"failed": failed, "installed": installed()}))


if __name__ == "__main__":
    main()
