"""Building an image with the Python version and packages of a host environment, to use in place of `host`.

The steps are: probe the base image, run `image build`, and read the result from the new image.
"""

import asyncio
import contextlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import click
import msgspec

from ... import client
from ...api import messages as m
from ...api.commands import EXEC, Exec
from ...api.images import BUILD_OVERRIDES, FAILED_STEP_HINT, IMAGE_BUILD, BuildImage, FallbackImage
from ...api.lifecycle import (
    CREATE,
    DESTROY,
    UNTIL_DISCONNECT,
    VARIABLES,
    CreateSandbox,
    DestroySandbox,
    ListRequiredEnv,
)
from ...errors import SandboxError
from ...text import TailBuffer, format_size, printable
from ..terminal import EventPrinter
from . import inventory
from .inventory import InstallOutcome, describe

T = TypeVar("T")

TOOLS = {"git": "git", "node": "nodejs", "npm": "npm", "cc": "build-essential", "c++": "build-essential"}
"""The commands that the image should have, each with its Debian package."""

_FOLDER = "/usr/local/share/sandboxed-python"
_BUILD_HOURS = 3
_APT = "DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends {} >/dev/null"
_PROBE_BASE = """\
import json, shutil, subprocess, sys
apt = shutil.which("apt-get")
listed = apt and subprocess.getoutput("apt-get indextargets --no-release-info --format '$(REPO_URI)'")
missing = [name for name in sys.argv[1:] if not shutil.which(name)]
print(json.dumps({"python": "%d.%d" % sys.version_info[:2], "missing": missing, "sources": (listed or "").split()}))
"""
_READ_OUTCOME = f"import ipykernel.kernelapp; print(open('{_FOLDER}/outcome.json').read())"


class _BaseImageInfo(msgspec.Struct):
    python: str
    missing: list[str]
    sources: list[str]


async def build(
    connection: client.Connection, caller: m.Caller, profile: str, image: FallbackImage, base: str | None
) -> str:
    """Build the image, and return a summary for the user. If the build fails, an existing image stays as it was."""
    environment = await asyncio.to_thread(inventory.take_inventory, image.python)
    base = base or f"python:{environment.python}-slim"
    announcement = f"Building an image of {image.python}, with {len(environment.wanted)} packages, from {base}"
    click.echo(printable(announcement), err=True)
    try:
        base_info = await _run_script(connection, caller, profile, base, [_PROBE_BASE, *TOOLS], _BaseImageInfo)
    except SandboxError as error:
        if error.reason not in ("image_missing", "start_failed"):
            raise
        hint = f"Run `docker pull {base}` first, or give --base-image one that has Python 3.9 or newer and pip."
        raise SandboxError(error.reason, error.message, hint) from None
    hosts = _apt_rules(base_info.sources) if base_info.missing else []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(os.path.realpath(name))
        (folder / "Containerfile").write_text(_containerfile(base, base_info.missing if hosts else []))
        (folder / "wanted.json").write_text(
            json.dumps({"wanted": environment.wanted, "barred": list(environment.skipped)})
        )
        shutil.copyfile(Path(__file__).with_name("install.py"), folder / "install.py")
        request = BuildImage(
            caller=caller,
            profile=profile,
            name=image.name,
            context=str(folder),
            allow_net=["@pip", *hosts],
            timeout=_BUILD_HOURS * 3600.0,
            stream=True,
        )
        try:
            built = await connection.call(IMAGE_BUILD, request, EventPrinter())
        except SandboxError as error:
            if error.hint != FAILED_STEP_HINT:
                raise
            hint = "The output above says why. Correct that, or name another base with --base-image."
            raise SandboxError(error.reason, error.message, hint) from None
    outcome = await _run_script(connection, caller, profile, image.name, [_READ_OUTCOME], InstallOutcome)
    lines = describe(environment, outcome, [] if hosts else base_info.missing)
    if base_info.python != environment.python:
        lines.append(f"The image has Python {base_info.python}, as {base} does, and yours is {environment.python}.")
    return "\n".join([*lines, f"Built {image.name} ({format_size(built.image.size)})."])


def _containerfile(base: str, commands: Iterable[str]) -> str:
    """Return the Containerfile. It names none of the user's packages: those are data, in wanted.json."""
    lines = [f"FROM {base}", "USER 0"]
    if packages := dict.fromkeys(TOOLS[name] for name in commands if name in TOOLS):
        steps = ["apt-get -qq update", _APT.format(" ".join(name for name in packages if name != "npm"))]
        # Some sources' Node has npm in it, and conflicts with the package of that name.
        if "npm" in packages:
            steps.append(f"(command -v npm >/dev/null || {_APT.format('npm')})")
        lines.append("RUN " + " && ".join([*steps, "apt-get clean", "rm -rf /var/lib/apt/lists/*"]))
    lines += [f"COPY install.py wanted.json {_FOLDER}/", f"RUN python3 {_FOLDER}/install.py && chmod -R a+rX {_FOLDER}"]
    return "\n".join([*lines, ""])


def _apt_rules(sources: Iterable[str]) -> list[str]:
    """Return network rules for the base image's apt sources. `@apt` reads the host's, and a Mac has none."""
    rules = []
    for source in sources:
        with contextlib.suppress(ValueError):
            url = urlsplit(source)
            if url.scheme in ("http", "https") and url.hostname and "*" not in url.hostname:
                default_port = 443 if url.scheme == "https" else 80
                rules.append(f"{url.hostname}:{url.port or default_port}")
    return list(dict.fromkeys(rules))


async def _run_script(
    connection: client.Connection, caller: m.Caller, profile: str, image: str, script: list[str], reply_type: type[T]
) -> T:
    """Run a Python script on an image, and decode the last line that it prints.

    The sandbox for it has no host files, no network and no real secrets.
    """
    required = await connection.call(VARIABLES, ListRequiredEnv(caller=caller, profile=profile))
    create = CreateSandbox(
        caller=msgspec.structs.replace(caller, secrets={name: secrets.token_hex(16) for name in required.secrets}),
        title=f"Inspecting {image}"[:200],
        profile=profile,
        image=image,
        allow_net=[],
        lifetime=UNTIL_DISCONNECT,
        overrides={**BUILD_OVERRIDES, "start_timeout": "1h"},
    )
    sandbox = (await connection.call(CREATE, create, EventPrinter())).id
    result = await connection.call(EXEC, Exec(sandbox=sandbox, command=["python", "-c", *script], timeout=120.0))
    await connection.call(DESTROY, DestroySandbox(sandbox=sandbox))
    try:
        return msgspec.json.decode(result.stdout.rstrip().rpartition("\n")[2], type=reply_type)
    except msgspec.DecodeError:
        stderr = TailBuffer()
        stderr.add(result.stderr.encode())
        message = f"Python does not work in the image {image}: {stderr.text(lines=2) or 'it printed nothing'}"
        raise SandboxError("build_failed", message, "Name another base with --base-image.") from None
