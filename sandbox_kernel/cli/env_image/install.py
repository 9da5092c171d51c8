"""A step of the build: it installs what wanted.json beside it lists, and writes what became of each to outcome.json.

The image's Python runs it, and may be as old as 3.9. Only the lack of ipykernel makes it fail.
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
_COMPILING = 900
"""The seconds that one package may take to build from its source."""
_OUT_OF_REACH = re.compile(r"Could not fetch URL (?!.*404 Client Error).*|No module named.*")
_PIP = {
    "PIP_BREAK_SYSTEM_PACKAGES": "1",
    "PIP_ROOT_USER_ACTION": "ignore",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_INPUT": "1",
}


def pip(*arguments: str, seconds: float | None = None) -> tuple[int | None, str]:
    """Its status, or None if the time ran out, and what it printed."""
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
    """Returns those that have none. pip installs all or nothing, so a group that fails for no named one is halved."""
    status, said = pip("install", "--no-deps", "--only-binary=:all:", "--", *pins) if pins else (0, "")
    if status == 0:
        return []
    if absent := [pin for pin in pins if _is_absent(pin, said)]:
        return [*absent, *install_wheels([pin for pin in pins if pin not in absent])]
    half = len(pins) // 2
    return [*install_wheels(pins[:half]), *install_wheels(pins[half:])] if half else pins


def install_source(pin: str) -> str | None:
    """Returns the kind of failure, if any."""
    print(f"Looking for the source of {pin}, which has no wheel", flush=True)
    status, said = pip("install", "--no-deps", "--", pin, seconds=_COMPILING)
    if status == 0:
        return None
    if _is_absent(pin, said):
        return "absent"
    print(*said.strip().splitlines()[-15:], sep="\n", flush=True)
    return "slow" if status is None else "broken"


def _is_absent(pin: str, said: str) -> bool:
    return f"no matching distribution found for {pin}\n".lower() in said.lower()


def complete(barred: set[str], constraints: str) -> None:
    """Add what packages need on Linux alone, or could not have in the user's version.

    Not by a name that is the user's own: on an index, that may be a stranger's package.
    """
    needs = set()
    for user, name in re.findall(r"(?m)^(\S+) \S+ requires (\S+), which is not installed", pip("check")[1]):
        with contextlib.suppress(metadata.PackageNotFoundError):
            if spelled(name) not in barred:
                needs |= {text for text in metadata.requires(user) or () if _is_plain_need(text, name)}
    for need in sorted(needs):
        print(f"Installing {need.partition(';')[0]}, which another package needs", flush=True)
        pip("install", "--constraint", constraints, "--", need, seconds=_COMPILING)


def _is_plain_need(text: str, name: str) -> bool:
    return (
        spelled(re.split(r"[^\w.-]", text)[0]) == spelled(name) and "@" not in text and "extra" not in text[len(name) :]
    )


def spelled(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def installed() -> dict[str, str]:
    found = (each.metadata for each in reversed(list(metadata.distributions())))
    return {spelled(about["Name"]): about["Version"] for about in found if about and about["Name"]}


def has_ipykernel() -> bool:
    return subprocess.run([sys.executable, "-c", "import ipykernel.kernelapp"], capture_output=True).returncode == 0


def main() -> None:
    folder = Path(__file__).parent
    asked = json.loads((folder / "wanted.json").read_text())
    pins = {f"{name}=={version}": name for name, version in sorted(asked["wanted"].items())}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(_PIP, PIP_CACHE_DIR=scratch)
        # If the index is out of reach, every package would pass for one that it lacks.
        status, said = pip("download", "-vv", "--no-deps", "--dest", scratch, "ipykernel")
        if status != 0 and ((cause := _OUT_OF_REACH.search(said)) or not has_ipykernel()):
            sys.exit(f"{cause[0] if cause else said[-2000:].strip()}\npip cannot reach the package index.")
        failed = {}
        for start in range(0, len(pins), _BATCH):
            batch = list(pins)[start : start + _BATCH]
            print(f"Installing packages {start + 1} to {start + len(batch)} of {len(pins)}", flush=True)
            failed.update({pins[pin]: why for pin in install_wheels(batch) if (why := install_source(pin))})
        Path(kept := f"{scratch}/kept").write_text("".join(f"{pin}\n" for pin in pins if pins[pin] not in failed))
        complete(set(asked["barred"]), kept)
        for options in (["--constraint", kept], ["--upgrade"]):
            if not has_ipykernel():
                print("Installing ipykernel", flush=True)
                said = pip("install", *options, "ipykernel")[1]
    if not has_ipykernel():
        sys.exit(f"{said.strip()}\nipykernel could not be installed.")
    (folder / "outcome.json").write_text(json.dumps({"failed": failed, "installed": installed()}))


if __name__ == "__main__":
    main()
