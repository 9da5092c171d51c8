"""Whether a snapshot works where it is to be used."""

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
from .connection import AgentConnection, Command
from .probes import probe

_UNMET = f"import sys, {records.PACKAGE}.guest.requirements as r; r.report(sys.argv[1:])"
_AGAIN = "Install the packages again here, and save a new snapshot."


def host_packages(plan: Plan) -> dict[str, str]:
    """Blocks. A layer relies on these, since pip installs only what they lack."""
    found: dict[str, str] = {}
    for folder in reversed(plan.box.bind["site_folders"] or ()):
        with contextlib.suppress(OSError):
            parts = (re.fullmatch(r"([\w.]+)-([\w.!+]+)\.dist-info", name, re.ASCII) for name in os.listdir(folder))
            found |= {re.sub("[_.]+", "-", part[1].lower()): part[2] for part in parts if part}
    return found


def check_machine(record: SnapshotRecord) -> None:
    if record.about.image == HOST_IMAGE and record.about.machine != platform.machine():
        raise _refusal(record, f"it was saved on {record.about.machine}, and this is {platform.machine()}", _AGAIN)


def image_for(
    record: SnapshotRecord, image: str, derived_from: str | None, may_change: bool
) -> tuple[str | None, str | None]:
    """What is to take the place of the profile's image, if anything, and what that was derived from.

    `image` is the sandbox's now. Unless it `may_change`, only one that was derived from the same will do.
    """
    about = record.about
    if about.image == image and (derived_from is None or image == HOST_IMAGE):
        return None, about.base_image if about.base_image != image else None
    if about.image != HOST_IMAGE and (may_change or about.base_image == (derived_from or image)):
        return about.image, about.base_image
    hint = f"Create a sandbox from it: `jupyter sandbox create --snapshot {record.id} --image {about.image}`."
    raise _refusal(record, f"it was saved on the image {about.image}, and this sandbox has {image}", hint)


async def check_box(record: SnapshotRecord, link: AgentConnection, plan: Plan, python: str) -> None:
    packages = await asyncio.to_thread(host_packages, plan)
    about, image = record.about, plan.settings.profile.image
    if about.image != image:
        raise _refusal(record, f"it was saved on the image {about.image}, and the settings now give {image}", _AGAIN)
    if about.python.split(".")[:2] != python.split(".")[:2]:
        raise _refusal(record, f"it was saved with Python {about.python}, and this is {python}", _AGAIN)
    if changed := [name for name, version in about.packages.items() if packages.get(name) != version]:
        asked = Command([PYTHON, "-I", "-c", _UNMET, *changed], "/", plan.env, plan.path)
        answer = await probe(link, asked)
        try:
            unmet = "; ".join(map(str, json.loads(answer.text.splitlines()[-1])[:5]))
        except (ValueError, TypeError, KeyError, IndexError, RecursionError):
            unmet = f"its Python does not start ({answer.complaint})"
        if unmet:
            hint = f"Put those versions back in your environment. Or: {_AGAIN}"
            raise _refusal(record, f"your Python environment has changed, and {unmet}", hint)


def _refusal(record: SnapshotRecord, why: str, hint: str) -> SandboxError:
    return SandboxError("incompatible", printable(f"{record.label} cannot be used: {why}."), printable(hint))
