"""The guest's environment variables and its kernel's command. Nothing is inherited: each variable is chosen here."""

import os
import re
import shutil
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..api.lifecycle import RequiredEnv
from ..api.messages import Caller, Program
from ..egress import presets, trust
from ..engines import EngineRegistry, Mount
from ..hostfs.settings_files import load_settings
from ..policy import packages, rules
from ..policy.folders import LAYER, within
from ..policy.settings import Profile
from ..store.write_history import GuestWriteHistory
from ..wire import records
from . import caches, etc, gpus, interpreters, network
from .remote_settings import HUB_VARIABLES

ENVIRONMENT = f"{LAYER}/env"
PYTHON = f"{ENVIRONMENT}/bin/python"
SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
COPIED = ("LANG", "LC_ALL", "LC_CTYPE", "TZ")
"""The variables that are copied from the caller for the host image, which has the caller's locales and time zones."""

# /tmp is in memory. Creating this database on disk takes longer than starting the box, and it is never kept.
_HISTORY = "--HistoryManager.hist_file=/tmp/.ipython-history.sqlite"

_STARTING = {records.STARTING_VARIABLE: "1"}
_MAGICS = f"--IPKernelApp.extra_extensions={records.PACKAGE}.guest.kernel.extension"


@dataclass(frozen=True)
class KernelCommand:
    """How to start a kernel in the box."""

    argv: list[str]
    env: dict[str, str]
    transport: str
    """"ipc" or "tcp", as in a connection file."""

    @property
    def is_ipython(self) -> bool:
        return _MAGICS in self.argv


def variables(profile: Profile, caller: Caller, from_plan: Mapping[str, str]) -> dict[str, str]:
    """Build the guest's environment. The profile's `env` wins over `pass_env`, and both win over `from_plan`."""
    proxy = f"http://127.0.0.1:{records.PROXY_PORT}"
    return {
        "HOME": etc.HOME,
        "USER": etc.USER,
        "LOGNAME": etc.USER,
        "LANG": "C.UTF-8",
        records.OUTPUTS_VARIABLE: profile.outputs,
        records.HOME_VARIABLE: caller.home,
        "VIRTUAL_ENV": ENVIRONMENT,
        **dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), proxy),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), "localhost,127.0.0.1,::1,0.0.0.0,sandbox"),
        **dict.fromkeys(trust.GUEST_VARIABLES, records.CA_BUNDLE),
        **from_plan,
        **{name: caller.variables[name] for name in profile.pass_env if name in caller.variables},
        **profile.env,
    }


def search_path(python: interpreters.Interpreter | None) -> list[str]:
    """List the folders that go before the image's own PATH. `python` is the host's Python, for the host image."""
    path = [f"{ENVIRONMENT}/bin", f"{etc.HOME}/.local/bin", *packages.PROGRAMS]
    if python:
        path += [records.SCRIPTS, f"{python.prefix}/bin", *filter(None, [python.user_programs]), *SYSTEM_PATH]
    return list(dict.fromkeys(path))


def python_of(program: Program | None, caller: Caller) -> str:
    """Return the host's interpreter that the kernel runs on. As in Jupyter, a bare `python` means the caller's own."""
    return program.argv[0] if program and os.path.isabs(program.argv[0]) and _is_python(program) else caller.python


def files_of(program: Program | None, caller: Caller) -> list[str]:
    """List the host's files that a wrapped kernel needs, besides its Python."""
    if program is None:
        return []
    found = None if _is_python(program) else shutil.which(program.argv[0], path=caller.variables.get("PATH"))
    return [path for path in (found, program.resource_dir) if path and os.path.isabs(path)]


def python_kernel() -> KernelCommand:
    """Return the command for the built-in Python kernel."""
    return KernelCommand(
        [PYTHON, "-m", "ipykernel_launcher", "-f", "{connection_file}", _MAGICS, _HISTORY], _STARTING, "ipc"
    )


def kernel(program: Program | None, caller: Caller, env: Mapping[str, str], on_host_image: bool) -> KernelCommand:
    """Return the command for the built-in kernel, or translate a wrapped kernel's command for the box."""
    if program is None:
        return python_kernel()
    argv = [word.replace("{resource_dir}", program.resource_dir or "") for word in program.argv]
    if _is_python(program):
        argv[0] = PYTHON
    elif on_host_image:
        argv[0] = shutil.which(argv[0], path=caller.variables.get("PATH")) or argv[0]
    # Jupyter would fill in ${NAME} from its own environment, tokens and all.
    known = {"PATH": ":".join((f"{ENVIRONMENT}/bin", *SYSTEM_PATH)), **env}
    own = {name: string.Template(value).safe_substitute(known) for name, value in program.env.items()}
    if {"ipykernel_launcher", "ipykernel"} & set(argv):
        return KernelCommand([*argv, _MAGICS, _HISTORY], own | _STARTING, "ipc")
    # Not every kernel can use unix sockets. These ports are on the box's own loopback.
    return KernelCommand(argv, own, "tcp")


def _is_python(program: Program) -> bool:
    return re.fullmatch(r"python[0-9.]*t?", os.path.basename(program.argv[0])) is not None


def from_host(caller: Caller, visible: Sequence[Mount]) -> dict[str, str]:
    """Pick the caller's variables that the host image needs. LD_LIBRARY_PATH keeps only folders that are mounted."""
    env = {name: caller.variables[name] for name in COPIED if caller.variables.get(name)}
    if os.path.exists("/bin/bash"):
        env["SHELL"] = "/bin/bash"  # what `!command` runs in
    for name in ("PYTHONPATH", "LD_LIBRARY_PATH"):
        entries = interpreters.search_path(caller.variables.get(name))
        if name == "LD_LIBRARY_PATH":
            entries = [entry for entry in entries if any(within(entry, mount.target) for mount in visible)]
        if entries:
            env[name] = ":".join(entries)
    return env


def required_env(
    caller: Caller,
    profile: str,
    write_history: GuestWriteHistory,
    overrides: Mapping[str, object],
    engines: EngineRegistry,
) -> RequiredEnv:
    """List what a client must send before a plan can be made: environment variables, and the values of secrets."""
    settings, _ = load_settings(caller, profile, overrides, write_history)
    groups = engines.env_names, interpreters.VARIABLES, presets.VARIABLES, trust.VARIABLES, COPIED
    proxy = [settings.proxy] if isinstance(settings.proxy, str) else []
    prefix = os.path.dirname(os.path.dirname(caller.python))
    context = presets.PresetContext(caller.home, prefix, {}, lambda path: not write_history.folder_holding(path))
    mentioned = presets.mentioned_variables(settings.profile.allow_net, context)
    for_hub = (*rules.HUB_VARIABLES, *(HUB_VARIABLES if settings.shared else ()))
    for_profile = (*settings.profile.pass_env, *gpus.VARIABLES, *(caches.VARIABLES if settings.profile.caches else ()))
    names = [name for group in (*groups, for_profile, proxy, mentioned, for_hub) for name in group]
    return RequiredEnv(names, network.secret_sources(settings.profile))
