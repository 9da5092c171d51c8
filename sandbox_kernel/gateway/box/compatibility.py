"""Checks that a snapshot works on this machine, image and Python."""

import asyncio
import contextlib
import json
import os
import platform
import re

from ...errors import SandboxError
from ...planning import Plan
from ...planning.environment import PYTHON
from ...policy.regions import HOST_IMAGE
from ...store.snapshots.catalog import SnapshotRecord
from ...text import printable
from ...wire import records
from .connection import AgentConnection, Command, probe

_REPORT_UNMET = f"import sys, {records.PACKAGE}.guest.requirements as r; r.report(sys.argv[1:])"
_REINSTALL = "Install the packages again here, and save a new snapshot."


def host_packages(plan: Plan) -> dict[str, str]:
    """Return the versions of the host's Python packages, by name. Blocks.

    A layer depends on these, since pip installs only what they lack.
    """
    found: dict[str, str] = {}
    for folder in reversed(plan.box.bind["site_folders"] or ()):
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):
                if match := re.fullmatch(r"([\w.]+)-([\w.!+]+)\.dist-info", name, re.ASCII):
                    found[re.sub("[_.]+", "-", match[1].lower())] = match[2]
    return found


def check_machine(record: SnapshotRecord) -> None:
    """Raise SandboxError for a snapshot of the host image that was saved on another architecture."""
    if record.about.image == HOST_IMAGE and record.about.machine != platform.machine():
        raise _incompatible(
            record, f"it was saved on {record.about.machine}, and this is {platform.machine()}", _REINSTALL
        )


def image_for(
    record: SnapshotRecord, image: str, derived_from: str | None, may_change: bool
) -> tuple[str | None, str | None]:
    """Choose the image to restore a snapshot on. Raise SandboxError if none is allowed.

    Return the image that replaces the profile's (or None), and the image that it was derived from (or None).

    `image` is the sandbox's current image. Unless `may_change` is set, the snapshot's image must have the same base.
    """
    metadata = record.about
    if metadata.image == image and (derived_from is None or image == HOST_IMAGE):
        return None, metadata.base_image if metadata.base_image != image else None
    if metadata.image != HOST_IMAGE and (may_change or metadata.base_image == (derived_from or image)):
        return metadata.image, metadata.base_image
    hint = f"Create a sandbox from it: `jupyter sandbox create --snapshot {record.id} --image {metadata.image}`."
    raise _incompatible(record, f"it was saved on the image {metadata.image}, and this sandbox has {image}", hint)


async def check_box(record: SnapshotRecord, connection: AgentConnection, plan: Plan, python: str) -> None:
    """Raise SandboxError unless the snapshot works with this box's image, Python version and host packages."""
    packages = await asyncio.to_thread(host_packages, plan)
    metadata = record.about
    image = plan.settings.profile.image
    if metadata.image != image:
        raise _incompatible(
            record, f"it was saved on the image {metadata.image}, and the settings now give {image}", _REINSTALL
        )
    if metadata.python.split(".")[:2] != python.split(".")[:2]:
        raise _incompatible(record, f"it was saved with Python {metadata.python}, and this is {python}", _REINSTALL)
    if changed := [name for name, version in metadata.packages.items() if packages.get(name) != version]:
        command = Command([PYTHON, "-I", "-c", _REPORT_UNMET, *changed], "/", plan.env, plan.path)
        result = await probe(connection, command)
        try:
            unmet = "; ".join(map(str, json.loads(result.stdout.splitlines()[-1])[:5]))
        except (ValueError, TypeError, KeyError, IndexError, RecursionError):
            unmet = f"its Python does not start ({result.stderr})"
        if unmet:
            hint = f"Put those versions back in your environment. Or: {_REINSTALL}"
            raise _incompatible(record, f"your Python environment has changed, and {unmet}", hint)


def _incompatible(record: SnapshotRecord, why: str, hint: str) -> SandboxError:
    return SandboxError("incompatible", printable(f"{record.label} cannot be used: {why}."), printable(hint))
