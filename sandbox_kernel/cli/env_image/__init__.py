"""The build: a look at the base image, `image build`, and a look at the result."""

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
from ...text import TailBuffer, format_size
from ..terminal import EventPrinter
from . import inventory
from .inventory import InstallOutcome, describe

T = TypeVar("T")

TOOLS = {"git": "git", "node": "nodejs", "npm": "npm", "cc": "build-essential", "c++": "build-essential"}
"""Each command, and its package in Debian."""

_FOLDER = "/usr/local/share/sandboxed-python"
_HOURS = 3
_APT = "DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends {} >/dev/null"
_LOOK_AT_BASE = """\
import json, shutil, subprocess, sys
apt = shutil.which("apt-get")
listed = apt and subprocess.getoutput("apt-get indextargets --no-release-info --format '$(REPO_URI)'")
missing = [name for name in sys.argv[1:] if not shutil.which(name)]
print(json.dumps({"python": "%d.%d" % sys.version_info[:2], "missing": missing, "sources": (listed or "").split()}))
"""
_READ_OUTCOME = f"import ipykernel.kernelapp; print(open('{_FOLDER}/outcome.json').read())"


class _Base(msgspec.Struct):
    python: str
    missing: list[str]
    sources: list[str]


async def build(
    connection: client.Connection, caller: m.Caller, profile: str, image: FallbackImage, base: str | None
) -> str:
    """Returns what to tell the user. If it fails, the image stays as it was."""
    found = await asyncio.to_thread(inventory.take_inventory, image.python)
    base = base or f"python:{found.python}-slim"
    EventPrinter()(
        m.Event(progress=f"Building an image of {image.python}, with {len(found.wanted)} packages, from {base}")
    )
    try:
        seen = await _ask(connection, caller, profile, base, [_LOOK_AT_BASE, *TOOLS], _Base)
    except SandboxError as error:
        if error.reason not in ("image_missing", "start_failed"):
            raise
        hint = f"Run `docker pull {base}` first, or give --base-image one that has Python 3.9 or newer and pip."
        raise SandboxError(error.reason, error.message, hint) from None
    hosts = _hosts(seen.sources) if seen.missing else []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(os.path.realpath(name))
        (folder / "Containerfile").write_text(_containerfile(base, seen.missing if hosts else []))
        (folder / "wanted.json").write_text(json.dumps({"wanted": found.wanted, "barred": list(found.skipped)}))
        shutil.copyfile(Path(__file__).with_name("install.py"), folder / "install.py")
        request = BuildImage(
            caller=caller,
            profile=profile,
            name=image.name,
            context=str(folder),
            allow_net=["@pip", *hosts],
            timeout=_HOURS * 3600.0,
            stream=True,
        )
        try:
            built = await connection.call(IMAGE_BUILD, request, EventPrinter())
        except SandboxError as error:
            if error.hint != FAILED_STEP_HINT:
                raise
            hint = "The output above says why. Correct that, or name another base with --base-image."
            raise SandboxError(error.reason, error.message, hint) from None
    outcome = await _ask(connection, caller, profile, image.name, [_READ_OUTCOME], InstallOutcome)
    lines = describe(found, outcome, [] if hosts else seen.missing)
    if seen.python != found.python:
        lines.append(f"The image has Python {seen.python}, as {base} does, and yours is {found.python}.")
    return "\n".join([*lines, f"Built {image.name} ({format_size(built.image.size)})."])


def _containerfile(base: str, commands: Iterable[str]) -> str:
    """No name of the user's packages is in it: those are data, in wanted.json."""
    lines = [f"FROM {base}", "USER 0"]
    if packages := dict.fromkeys(TOOLS[name] for name in commands if name in TOOLS):
        steps = ["apt-get -qq update", _APT.format(" ".join(name for name in packages if name != "npm"))]
        # Some sources' Node has npm in it, and conflicts with the package of that name.
        steps += [f"(command -v npm >/dev/null || {_APT.format('npm')})"] * ("npm" in packages)
        lines.append("RUN " + " && ".join([*steps, "apt-get clean", "rm -rf /var/lib/apt/lists/*"]))
    lines += [f"COPY install.py wanted.json {_FOLDER}/", f"RUN python3 {_FOLDER}/install.py && chmod -R a+rX {_FOLDER}"]
    return "\n".join([*lines, ""])


def _hosts(sources: Iterable[str]) -> list[str]:
    """The rules for the base image's own apt sources. A Mac has none for `@apt` to read."""
    found = []
    for source in sources:
        with contextlib.suppress(ValueError):
            if (url := urlsplit(source)).scheme in ("http", "https") and url.hostname and "*" not in url.hostname:
                found.append(f"{url.hostname}:{url.port or (443 if url.scheme == 'https' else 80)}")
    return list(dict.fromkeys(found))


async def _ask(
    connection: client.Connection, caller: m.Caller, profile: str, image: str, script: list[str], kind: type[T]
) -> T:
    """What a script prints in a sandbox on that image, which has no files, network or real secrets."""
    wanted = await connection.call(VARIABLES, ListRequiredEnv(caller=caller, profile=profile))
    create = CreateSandbox(
        caller=msgspec.structs.replace(caller, secrets={name: secrets.token_hex(16) for name in wanted.secrets}),
        title=f"A look at {image}"[:200],
        profile=profile,
        image=image,
        allow_net=[],
        lifetime=UNTIL_DISCONNECT,
        overrides={**BUILD_OVERRIDES, "start_timeout": "1h"},
    )
    sandbox = (await connection.call(CREATE, create, EventPrinter())).id
    done = await connection.call(EXEC, Exec(sandbox=sandbox, command=["python", "-c", *script], timeout=120.0))
    await connection.call(DESTROY, DestroySandbox(sandbox=sandbox))
    try:
        return msgspec.json.decode(done.stdout.rstrip().rpartition("\n")[2], type=kind)
    except msgspec.DecodeError:
        (said := TailBuffer()).add(done.stderr.encode())
        message = f"Python does not work in the image {image}: {said.text(lines=2) or 'it printed nothing'}"
        raise SandboxError("build_failed", message, "Name another base with --base-image.") from None
