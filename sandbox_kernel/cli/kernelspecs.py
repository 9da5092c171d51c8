"""Making launcher entries for profiles and for other kernels."""

import json
import re
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from jupyter_core.paths import ENV_JUPYTER_PATH, jupyter_data_dir

from .. import client
from ..api.messages import Check
from ..errors import SandboxError, suggest
from ..text import printable, quoted
from . import environments
from .terminal import profile_option, run

if TYPE_CHECKING:
    from jupyter_client.kernelspec import KernelSpec

BUILT_IN = "sandboxed-python"
PROVISIONER = "sandbox-provisioner"


@click.group("kernelspec")
def group() -> None:
    """Entries in Jupyter's list of kernels. Remove one with `jupyter kernelspec remove`."""


@group.command()
@click.argument("name", required=False)
@profile_option
@click.option("--wrap", metavar="KERNEL", help="An installed kernel to run in the sandbox, such as bash.")
@click.option("--python", metavar="PATH", help="Another Python, or its environment's folder, to run the kernel on.")
@click.option("--conda", metavar="NAME", help="Likewise, a conda environment by its name.")
@click.option("--display-name", help="What the launcher calls it.")
@click.option("--sys-prefix", is_flag=True, help="Add it for this Python environment rather than for you.")
@click.option("--replace", is_flag=True, help="Overwrite an entry of the same name.")
def add(
    name: str | None,
    profile: str,
    wrap: str | None,
    python: str | None,
    conda: str | None,
    display_name: str | None,
    sys_prefix: bool,
    replace: bool,
) -> None:
    """Add a kernel that runs in a sandbox with the given profile."""
    if sum(given is not None for given in (wrap, python, conda)) > 1:
        raise click.UsageError("Give only one of --wrap, --python and --conda.")

    async def work() -> str:
        with await client.connect() as connection:
            await client.describe_caller(connection, profile, with_secrets=False)  # refuses an unknown profile
        original = _installed(wrap or BUILT_IN)
        environment = environments.find(python, conda)
        suffix = [*([environment.name] if environment else []), *([] if profile == "default" else [profile])]
        chosen = (name or "-".join([f"sandboxed-{wrap or 'python'}", *suffix])).lower()
        folder = _folder(chosen, ENV_JUPYTER_PATH[0] if sys_prefix else jupyter_data_dir(), replace)
        spec = _wrapping(original, wrap) if wrap else original.to_dict()
        spec["display_name"] = display_name or " ".join([spec["display_name"], *(f"({word})" for word in suffix)])
        config = spec["metadata"]["kernel_provisioner"]["config"]
        config["profile"] = profile
        if environment:
            config["kernel"] = environment.program
        # -E and -P keep the notebook's folder, which the guest writes, off the launcher's import path.
        launcher = [sys.executable, "-E", "-P", "-m", "sandbox_kernel.launcher"]
        spec["argv"] = [*launcher, "--kernelspec", str(folder / "kernel.json"), "-f", "{connection_file}"]
        _write(folder, spec, Path(original.resource_dir))
        return f"Added {quoted(spec['display_name'])} as {chosen}, in {folder}"

    click.echo(printable(run(work())))


def check_installed() -> Check:
    try:
        spec = _installed(BUILT_IN)
    except SandboxError:
        hint = "Install sandbox-kernel again, in the environment that Jupyter runs from."
        return Check(name="kernelspec", ok=False, message=f"Jupyter does not find {BUILT_IN}.", hint=hint)
    return Check(name="kernelspec", ok=True, message=spec.resource_dir)


def _installed(name: str) -> "KernelSpec":
    from jupyter_client.kernelspec import KernelSpecManager

    manager = KernelSpecManager()
    try:
        return manager.get_kernel_spec(name)
    except (KeyError, ValueError):
        hint = suggest(name, manager.find_kernel_specs())
        raise SandboxError("bad_kernelspec", f"No usable kernel {quoted(name)} is installed.", hint) from None


def _wrapping(original: "KernelSpec", name: str) -> dict[str, Any]:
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


def _folder(name: str, data_folder: str, replace: bool) -> Path:
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,99}", name):
        hint = "Use letters, digits, dots, hyphens and underscores."
        raise SandboxError("bad_kernelspec", f"{quoted(name)} is not a name for a kernel.", hint)
    folder = Path(data_folder, "kernels", name)
    if (folder.exists() or name == BUILT_IN) and not replace:
        hint = "Give another name or --profile, or pass --replace."
        raise SandboxError("bad_kernelspec", f"There is a kernel {quoted(name)} already.", hint)
    return folder


def _write(folder: Path, spec: dict[str, Any], logos: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for logo in logos.glob("logo-*") if logos != folder else ():
            shutil.copyfile(logo, folder / logo.name)
        (folder / "kernel.json").write_text(json.dumps(spec, indent=2) + "\n")
    except OSError as error:
        raise SandboxError(
            "bad_kernelspec", f"Cannot write {folder}: {error.strerror}.", "Check its permissions."
        ) from None
