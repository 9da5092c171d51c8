"""`jupyter sandbox kernelspec`: adding launcher entries for profiles, other environments and other kernels."""

import contextlib
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from jupyter_core.paths import ENV_JUPYTER_PATH, jupyter_data_dir

from .. import client
from ..api.images import FALLBACK_IMAGE, FindFallbackImage
from ..api.lifecycle import DoctorCheck
from ..client.kernel import BUILT_IN, PROVISIONER
from ..errors import SandboxError, suggest
from ..policy import values
from ..policy.regions import HOST_IMAGE
from ..text import printable, quoted
from . import env_image, environments
from .terminal import profile_option, run

if TYPE_CHECKING:
    from jupyter_client.kernelspec import KernelSpec


@dataclass(frozen=True)
class _AddOptions:
    """The arguments and options of `kernelspec add`."""

    name: str | None
    profile: str
    wrap: str | None
    python: str | None
    conda: str | None
    build_image: bool
    base_image: str | None
    display_name: str | None
    sys_prefix: bool
    replace: bool


@click.group("kernelspec")
def group() -> None:
    """Add entries to Jupyter's list of kernels.

    Remove one with `jupyter kernelspec remove`.
    """


@group.command()
@click.argument("name", required=False)
@profile_option
@click.option("--wrap", metavar="KERNEL", help="An installed kernel to run in the sandbox, such as bash.")
@click.option("--python", metavar="PATH", help="Another Python, or its environment's folder, to run the kernel on.")
@click.option("--conda", metavar="NAME", help="A conda environment to run the kernel on, by its name.")
@click.option("--build-image", is_flag=True, help="Run it on an image of its Python's packages, even on Linux.")
@click.option("--base-image", metavar="IMAGE", help="The base of that image.  [default: python:VERSION-slim]")
@click.option("--display-name", help="The name that the launcher shows.")
@click.option("--sys-prefix", is_flag=True, help="Add it for this Python environment rather than for you.")
@click.option("--replace", is_flag=True, help="Overwrite an entry of the same name.")
def add(**given: Any) -> None:
    """Add a kernel that runs in a sandbox with the given profile.

    NAME is the kernelspec's name. The default is made from the options, such as sandboxed-python-PROFILE.

    Docker Desktop cannot show your own environment to a sandbox. There, this builds an image with the same Python
    version and packages, and lists those that it skipped. Run it again to update that image.
    """
    options = _AddOptions(**given)
    if sum(choice is not None for choice in (options.wrap, options.python, options.conda)) > 1:
        raise click.UsageError("Give only one of --wrap, --python and --conda.")
    base_image = None if options.base_image is None else _parse_base_image(options.base_image)

    async def work() -> list[str]:
        with await client.connect() as connection:
            return await _add(connection, options, base_image)

    click.echo(printable("\n".join(run(work())), 1 << 20, keep="\n"))


async def _add(connection: client.Connection, options: _AddOptions, base_image: str | None) -> list[str]:
    """Write the kernelspec, and first build its image if it needs one. Return the lines to print."""
    profile = options.profile
    caller = await client.describe_caller(connection, profile, with_secrets=False)  # refuses an unknown profile
    original = _installed_spec(options.wrap or BUILT_IN)
    environment = environments.find(options.python, options.conda)
    spec = _wrapped_spec(original, options.wrap) if options.wrap else original.to_dict()
    config = spec["metadata"]["kernel_provisioner"]["config"]
    config.pop("image", None)  # an entry that replaced the built-in one may have it
    config["profile"] = profile
    suffixes = []
    if environment:
        config["kernel"] = environment.program
        suffixes.append(environment.name)
    if profile != "default":
        suffixes.append(profile)

    program = client.read_config(config, original.resource_dir).kernel
    image = await connection.call(FALLBACK_IMAGE, FindFallbackImage(caller=caller, profile=profile, program=program))
    needs_build = image.is_needed or options.build_image or bool(base_image)
    if needs_build and program and not Path(program.argv[0]).name.startswith("python"):
        message = f"The kernel {quoted(options.wrap or '')} is not a Python package, so it would not be in the image."
        raise SandboxError("bad_kernelspec", message, "Give a --profile whose `image` has that kernel.")
    if needs_build and not image.is_needed:
        config["image"] = image.name
        suffixes.append("image")

    name = (options.name or "-".join([f"sandboxed-{options.wrap or 'python'}", *suffixes])).lower()
    spec["display_name"] = options.display_name or " ".join([spec["display_name"], *(f"({word})" for word in suffixes)])
    folder = _spec_folder(name, ENV_JUPYTER_PATH[0] if options.sys_prefix else jupyter_data_dir())
    # -E and -P keep the notebook's folder, which the guest writes, off the launcher's import path.
    launcher = [sys.executable, "-E", "-P", "-m", "sandbox_kernel.launcher"]
    spec["argv"] = [*launcher, "--kernelspec", str(folder / "kernel.json"), "-f", "{connection_file}"]
    is_built_in = name == BUILT_IN and not (options.wrap or suffixes or options.display_name or options.replace)
    only_updates_image = needs_build and (is_built_in or _has_same_spec(folder, spec))
    if (folder.exists() or name == BUILT_IN) and not (options.replace or only_updates_image):
        hint = "Give another name or --profile, or pass --replace."
        raise SandboxError("bad_kernelspec", f"There is a kernel {quoted(name)} already.", hint)

    lines = []
    if needs_build:
        lines.append(await env_image.build(connection, caller, profile, image, base_image))
    if only_updates_image:
        lines.append(printable(f"{quoted(spec['display_name'])} runs on it, from each kernel's next start."))
    else:
        _write_spec(folder, spec, Path(original.resource_dir))
        lines.append(printable(f"Added {quoted(spec['display_name'])} as {name}, in {folder}"))
    return lines


def _parse_base_image(text: str) -> str:
    try:
        if (name := values.image(text)) == HOST_IMAGE:
            raise ValueError("`host` is your own environment, which no image can be built from")
    except ValueError as error:
        raise click.BadParameter(f"{error}.", param_hint="--base-image") from None
    return name


def check_installed() -> DoctorCheck:
    """Check that Jupyter finds the built-in kernelspec."""
    try:
        spec = _installed_spec(BUILT_IN)
    except SandboxError:
        hint = "Install sandbox-kernel again, in the environment that Jupyter runs from."
        return DoctorCheck(name="kernelspec", ok=False, message=f"Jupyter does not find {BUILT_IN}.", hint=hint)
    return DoctorCheck(name="kernelspec", ok=True, message=spec.resource_dir)


def check_entries() -> Iterator[DoctorCheck]:
    """Yield a failed check for each sandboxed kernelspec whose program does not exist."""
    from jupyter_client.kernelspec import KernelSpecManager

    for name, entry in sorted(KernelSpecManager().get_all_specs().items()):
        with contextlib.suppress(LookupError, TypeError):
            program = entry["spec"]["metadata"]["kernel_provisioner"]["config"]["kernel"]["argv"][0]
            if os.path.isabs(program) and not os.path.exists(program):
                hint = f"Make that environment again, or run `jupyter kernelspec remove {shlex.quote(name)}`."
                yield DoctorCheck(
                    name="kernelspec", ok=False, message=f"{name} runs {program}, which does not exist.", hint=hint
                )


def _installed_spec(name: str) -> "KernelSpec":
    from jupyter_client.kernelspec import KernelSpecManager

    manager = KernelSpecManager()
    try:
        return manager.get_kernel_spec(name)
    except (KeyError, ValueError):
        hint = suggest(name, manager.find_kernel_specs())
        raise SandboxError("bad_kernelspec", f"No usable kernel {quoted(name)} is installed.", hint) from None


def _wrapped_spec(original: "KernelSpec", name: str) -> dict[str, Any]:
    """Return a kernelspec that runs an ordinary kernel in a sandbox."""
    provisioner = original.metadata.get("kernel_provisioner", {}).get("provisioner_name", "local-provisioner")
    if provisioner != "local-provisioner" or not original.argv:
        raise SandboxError(
            "bad_kernelspec",
            f"The kernel {quoted(name)} is started by {quoted(provisioner)}, not by a plain command.",
            "Wrap an ordinary kernel. For Sandboxed Python with another profile, leave out --wrap.",
        )
    program = {"argv": original.argv, "env": original.env, "resource_dir": original.resource_dir}
    metadata = {
        **original.metadata,
        "supported_encryption": ["curve"],
        "kernel_provisioner": {"provisioner_name": PROVISIONER, "config": {"kernel": program}},
    }
    return {
        **original.to_dict(),
        "display_name": f"Sandboxed {original.display_name}",
        "env": {},
        "metadata": metadata,
    }


def _spec_folder(name: str, data_folder: str) -> Path:
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,99}", name):
        hint = "Use letters, digits, dots, hyphens and underscores."
        raise SandboxError("bad_kernelspec", f"{quoted(name)} is not a name for a kernel.", hint)
    return Path(data_folder, "kernels", name)


def _has_same_spec(folder: Path, spec: dict[str, Any]) -> bool:
    try:
        return bool(json.loads((folder / "kernel.json").read_bytes()) == spec)
    except (OSError, ValueError):
        return False


def _write_spec(folder: Path, spec: dict[str, Any], logos: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if logos != folder:
            for logo in logos.glob("logo-*"):
                shutil.copyfile(logo, folder / logo.name)
        (folder / "kernel.json").write_text(json.dumps(spec, indent=2) + "\n")
    except OSError as error:
        raise SandboxError(
            "bad_kernelspec", f"Cannot write {folder}: {error.strerror}.", "Check its permissions."
        ) from None
