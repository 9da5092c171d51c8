"""The checks for ways around a policy. Each yields a Bypass, with its fix, for everything that it finds open.

The checks only read settings and permissions. They open no credential and connect to nothing.
"""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from ..api.lifecycle import Bypass
from ..errors import SandboxError
from ..hostfs.settings_files import in_order, system_files
from ..policy import schema, settings
from ..policy.folders import outermost, with_home, within
from ..policy.regions import Region
from ..text import some_of
from .facts import ProcessFacts, ServerFacts

_START_UP_FILES = (".profile", ".bash_profile", ".bash_login", ".bashrc", ".zshenv", ".zprofile")

SYSTEM_FILE = "/etc/jupyter/sandbox.toml"

_CONFIG = "/etc/jupyter/jupyter_server_config.py"
_SANDBOX_ONLY = f"Set `sandbox_only = true` under `[ceiling]` in {SYSTEM_FILE}, and restart the servers."
_HARMLESS = ("jupyter_ext", "jupyter_server_terminals", "jupyterhub", "jupyterlab", "notebook", "notebook_shim")
"""Extensions whose features have their own checks. An extension that is in neither list is reported as unknown."""
_HARMFUL = {
    "jupyter_server_proxy": ("server-proxy", "starts programs outside the sandbox, and reaches every local port"),
    "jupyter_lsp": ("language-servers", "runs language servers outside the sandbox, on the user's files and settings"),
    "jupyterlab_jupytext": ("jupytext", "runs any .jupytext.py that it finds beside a notebook, outside the sandbox"),
}

ENGINE_SOCKETS = (
    "/var/run/docker.sock",
    "/run/podman/podman.sock",
    "/run/containerd/containerd.sock",
    "/run/crio/crio.sock",
)
SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount/token"

_GATEWAY_DOC = "the shared gateway (docs/admin/shared-gateway.md)"

_MAX_LISTED = 4
_MAX_SYMLINKS = 40


def check_programs(facts: ProcessFacts) -> Iterator[Bypass]:
    """Check for code that a user could make the server run as it starts, or run in its place."""
    if facts.user_site and can_change(facts.user_site):
        yield Bypass(
            "user-site",
            f"The server's Python runs whatever a user puts in {_listed([facts.user_site])}.",
            'Add `"PYTHONNOUSERSITE": "1"` to `c.Spawner.environment`.',
        )
    if facts.server and _was_started_by_a_shell(facts):
        candidates = [facts.variables.get("BASH_ENV"), *(os.path.join(facts.home, name) for name in _START_UP_FILES)]
        if files := [path for path in candidates if path and can_change(path)]:
            yield Bypass(
                "shell",
                f"A shell started the server, and may have run the user's {_listed(files[:2])}.",
                "Have the spawner start the server itself: `c.LocalProcessSpawner.shell_cmd = []`. If the shell is a "
                "script of yours that reads no file of the user's, end it with: exec env -u SHLVL -u PWD COMMAND",
            )
    if paths := outermost(_changeable(facts)):
        yield Bypass(
            "environment",
            f"A user can change the programs or the configuration that the server runs, in {_listed(paths)}.",
            "Install as root, and let no user write there. Keep users' folders off the server's PATH and PYTHONPATH.",
        )


def _was_started_by_a_shell(facts: ProcessFacts) -> bool:
    """Return True if the server has variables that a shell sets. No spawner passes these on.

    The parent process would not tell, because a shell replaces itself with its last command.
    """
    return "SHLVL" in facts.variables or "PWD" in facts.variables


def _changeable(facts: ProcessFacts) -> Iterator[str]:
    """Yield the server's program folders, and their direct entries, that the user can change.

    The user's own packages and configuration have separate checks.
    """
    searched = [facts.variables[name] for name in ("PATH", "LD_LIBRARY_PATH") if facts.variables.get(name)]
    entries = [entry or "." for path in searched for entry in path.split(":")]
    folders = [*facts.prefixes, *facts.import_path, *entries]
    for config in facts.server.config_folders if facts.server else ():
        if not _is_at_home(config, facts.home):
            folders += [config, f"{config}/jupyter_server_config.d"]
    for folder in dict.fromkeys(folders):
        if folder != facts.user_site:
            if can_change(folder):
                yield folder
            else:
                yield from _changeable_in(folder)


def _changeable_in(folder: str) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return [entry.path for entry in entries if _can_change_entry(entry)]
    return []


def _can_change_entry(entry: os.DirEntry[str]) -> bool:
    """Return True if the user can change this file or folder.

    Devices do not count: some systems link a disabled program to /dev/null, which anybody may write.
    """
    if not (entry.is_file() or entry.is_dir()):
        return False
    return can_change(entry.path) if entry.is_symlink() else _can_write(entry.path)


@dataclass(frozen=True)
class SettingsFiles:
    user: Sequence[schema.SettingsFile]
    """The files in the user's home folder."""
    admin: Sequence[schema.SettingsFile]
    """All other files, lowest priority first."""
    errors: Sequence[SandboxError]
    """The errors from reading files outside the home folder."""

    def ceilings(self, key: str) -> list[Any]:
        """Return the value of `key` in each administrator's ceiling that sets it."""
        return [file.sections["ceiling"][key] for file in self.admin if key in file.sections.get("ceiling", {})]


def read_settings_files(facts: ProcessFacts) -> SettingsFiles:
    """Read the settings files of a process, and sort them into the user's and the administrator's."""
    files: list[schema.SettingsFile] = []
    errors: list[SandboxError] = []
    for path in in_order(facts.settings):
        try:
            if file := _read_settings(path):
                files.append(file)
        except SandboxError as error:
            if not _is_at_home(path, facts.home):
                errors.append(error)
    own = [file for file in files if _is_at_home(file.path, facts.home)]
    return SettingsFiles(own, [file for file in files if file not in own], errors)


def is_set_by_an_administrator(facts: ProcessFacts) -> bool:
    """Return True if a ceiling is in a system file, or in one that this user cannot change."""
    paths_with_ceiling = (file.path for file in read_settings_files(facts).admin if file.sections.get("ceiling"))
    return any(path in system_files() or not can_change(path) for path in paths_with_ceiling)


def check_ceiling(facts: ProcessFacts, files: SettingsFiles) -> Iterator[Bypass]:
    """Check that the settings state a policy, and that the user cannot change it."""
    for error in files.errors:
        yield Bypass("settings", f"The policy cannot be judged. {error.message}", error.hint)
    if not any(file.sections.get("ceiling") for file in files.admin):
        yield Bypass(
            "ceiling",
            "No administrator's file has a ceiling, so a user may ask for any network and any limits.",
            f"Add `[ceiling]` to {SYSTEM_FILE}, with `allow_net` and the limits.",
        )
    elif not (any(map(_limits_hosts, files.ceilings("allow_net"))) or _all_run_on_the_shared_gateway(files)):
        yield Bypass(
            "ceiling-network",
            "The ceiling does not bound the network, so a user may allow any host.",
            f'List the hosts as `allow_net` under `[ceiling]` in {SYSTEM_FILE}, with no "*".',
        )
    present = [file.path for file in files.admin]
    if paths := [path for path in present if can_change(path)]:
        yield Bypass(
            "ceiling-file",
            f"A user can change or remove {_listed(paths)}.",
            "Give the file, and every folder above it, to root, and let nobody else write them.",
        )
    if paths := [path for path in facts.settings if path not in present and can_change(path)]:
        yield Bypass(
            "user-settings",
            f"A user's own settings are read, from {_listed(paths)}. They cannot raise the ceiling, but they can mount "
            "any folder that the user can read, and a secret's from_command runs outside the sandbox.",
            f'Add `"JUPYTER_SANDBOX_CONFIG": "{SYSTEM_FILE}"` to `c.Spawner.environment`.',
        )


def _read_settings(path: str) -> schema.SettingsFile | None:
    if not os.path.lexists(path):
        return None
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return schema.parse(path, file.read(schema.MAX_FILE_BYTES + 1))
    raise SandboxError("bad_settings", f"Cannot read {_listed([path])}.", "Make it readable, or remove it.")


def _limits_hosts(rules: schema.Entries) -> bool:
    return all(isinstance(rule, str) or rule.target != "*" for rule in rules)


def _all_run_on_the_shared_gateway(files: SettingsFiles) -> bool:
    """Return True if every profile runs on the shared gateway, which has its own ceiling.

    A request may name any profile and any region, so a profile with regions does not count.
    """
    profiles = {schema.DEFAULT_PROFILE}.union(*(file.profiles for file in files.admin))
    try:
        resolved = [settings.resolve(files.admin, profile, {}) for profile in profiles]
    except SandboxError:
        return False
    return all(one.shared and not one.regions for one in resolved)


def check_server(facts: ProcessFacts, files: SettingsFiles) -> Iterator[Bypass]:
    """Check what a Jupyter server will do for its user outside any sandbox."""
    if facts.server:
        yield from _check_code_execution(facts.server, files)
        yield from _check_extensions(facts.server)
        yield from _check_user_files(facts, facts.server)
    elif facts.base_url:
        yield Bypass(
            "extension",
            "The server runs without the sandbox's extension, or with an older one. Nothing then enforces "
            "sandbox_only, and the rest of the server's configuration cannot be judged.",
            f"{_extension_hint('jupyter_ext', True)} "
            "If that is there, the server's log says why the extension did not load.",
        )
    else:
        yield Bypass(
            "no-server",
            "This user has no Jupyter server running here, so terminals, kernels, extensions and the rest of a "
            "server's configuration cannot be judged.",
            "Start an ordinary user's server, and run this as that user on its machine, or read that server's log.",
        )
    if facts.is_under_a_hub and not _has_own_domain(facts):
        yield Bypass(
            "domains",
            "All users' servers have one origin, so a page from one of them can act as any user who opens it.",
            "Give the Hub a wildcard DNS name and certificate, and set `c.JupyterHub.subdomain_host`.",
        )


def _check_code_execution(server: ServerFacts, files: SettingsFiles) -> Iterator[Bypass]:
    if server.has_terminals:
        yield Bypass("terminals", "Jupyter's terminals are on, and each is a shell outside the sandbox.", _SANDBOX_ONLY)
    if not server.is_sandbox_only:
        message = "The server starts unsandboxed kernels such as python3, even those that its launcher hides."
        yield Bypass("kernels", message, _SANDBOX_ONLY)
    elif not any(files.ceilings("sandbox_only")):
        message = "No administrator's file sets sandbox_only, so the next server may start unsandboxed kernels."
        yield Bypass("kernels", message, _SANDBOX_ONLY)
    if server.installs_extensions:
        yield Bypass(
            "extension-manager",
            "JupyterLab's extension manager runs pip outside the sandbox, on a package of the user's choice.",
            f'Set `c.LabApp.extension_manager = "readonly"` in {_CONFIG}.',
        )
    if server.host_exporters:
        lines = " and ".join(f"`c.{name}.enabled = False`" for name in server.host_exporters)
        message = "An export to PDF or PNG runs the notebook's TeX or scripts outside the sandbox."
        yield Bypass("exports", message, f"Set {lines} in {_CONFIG}.")


def _check_extensions(server: ServerFacts) -> Iterator[Bypass]:
    for module in server.extensions:
        if module.partition(".")[0] not in _HARMLESS:
            name, does = _HARMFUL.get(module, ("other-extension", "may run programs or reach files for the user"))
            shown = _listed([module])
            yield Bypass(name, f"The server extension {shown} {does}.", _extension_hint(shown, False))


def _extension_hint(extension: str, is_on: bool) -> str:
    return f'Add `c.ServerApp.jpserver_extensions.update({{"{extension}": {is_on}}})` to {_CONFIG}.'


def _check_user_files(facts: ProcessFacts, server: ServerFacts) -> Iterator[Bypass]:
    if folders := [path for path in server.config_folders if _is_at_home(path, facts.home) and can_change(path)]:
        yield Bypass(
            "user-config",
            f"The server runs the configuration in {_listed(folders)}. A user can run any code there, or turn the "
            "sandbox's extension off.",
            "Set `c.Spawner.disable_user_config = True`.",
        )
    root = os.path.realpath(server.root)
    private_paths = map(os.path.realpath, (facts.home, *facts.settings, *facts.private))
    if exposed := outermost(path for path in private_paths if within(path, root)):
        message = f"The server's root holds {_listed(exposed)}, and so the user's settings and state. "
        message += (
            "Jupyter lets the user write them."
            if server.allows_hidden
            else "Jupyter hides most of those, but a sandbox that starts in a hidden folder can write there."
        )
        yield Bypass("root", message, 'Set `c.Spawner.notebook_dir = "~/work"`, and create that folder.')


def _has_own_domain(facts: ProcessFacts) -> bool:
    """Return True if the Hub gives each user a domain. Otherwise the callback has no host, or the Hub's."""
    callback_url = facts.variables.get("JUPYTERHUB_OAUTH_CALLBACK_URL", "")
    hub_url = facts.variables.get("JUPYTERHUB_HOST", "")
    try:
        return urlsplit(callback_url).hostname not in (None, urlsplit(hub_url).hostname)
    except ValueError:
        return False


def check_credentials(facts: ProcessFacts, files: SettingsFiles) -> Iterator[Bypass]:
    """Check for keys, container engines and clusters that the user's own process can reach."""
    profiles = [profile for file in files.admin for profile in file.profiles.values()]
    if names := [name for profile in profiles for name in profile.get("secrets", {})]:
        yield Bypass(
            "secrets",
            f"The user's own process reads {_listed(names)}, so any other way around gives the user the value.",
            f"Move each secret to {_GATEWAY_DOC}, and take its variable or file away from the servers.",
        )
    if daemons := list(_reachable_daemons(facts, files)):
        yield Bypass(
            "docker",
            f"The user can reach a container engine that is not their own, at {_listed(daemons)}. Unless it is "
            "rootless, that is root on its machine.",
            f"Take that access away. Use bubblewrap, the user's own rootless Podman, or {_GATEWAY_DOC}.",
        )
    if paths := [path for path in _cluster_files(facts, files) if os.path.isfile(path) and os.access(path, os.R_OK)]:
        yield Bypass(
            "cluster",
            f"The user can read a cluster's credentials, in {_listed(paths)}. "
            "Whoever may create pods needs no sandbox.",
            f"Mount no service account's token and no kubeconfig for the servers, and use {_GATEWAY_DOC}.",
        )


def _cluster_files(facts: ProcessFacts, files: SettingsFiles) -> list[str]:
    named = [SERVICE_ACCOUNT, "~/.kube/config", *facts.variables.get("KUBECONFIG", "").split(":")]
    named += [file.sections.get("kubernetes", {}).get("kubeconfig", "") for file in (*files.admin, *files.user)]
    named += [region.cluster.kubeconfig or "" for region in _regions(files)]
    return [with_home(path, facts.home) for path in named]


def _regions(files: SettingsFiles) -> list[Region]:
    return [region for file in (*files.admin, *files.user) for region in file.sections.get("regions", {}).values()]


def _reachable_daemons(facts: ProcessFacts, files: SettingsFiles) -> Iterator[str]:
    named = [(facts.variables.get("DOCKER_HOST"), facts.variables.get("DOCKER_CERT_PATH"))]
    named += [(region.host, region.cert_path) for region in _regions(files)]
    for url, keys in [*named, *((f"unix://{path}", None) for path in ENGINE_SOCKETS)]:
        scheme, _, place = (url or "").partition("://")
        if scheme == "unix" and _is_foreign_socket(place):
            yield place
        elif place and scheme != "unix" and (not keys or os.access(os.path.expanduser(f"{keys}/key.pem"), os.R_OK)):
            yield f"{scheme}://{place.rpartition('@')[2]}"


def _is_foreign_socket(path: str) -> bool:
    """Return True for a socket that the user can write, unless it is their own, as a rootless daemon's is."""
    try:
        status = os.stat(path)
    except OSError:
        return False
    is_own = status.st_uid == os.getuid() != 0
    return stat.S_ISSOCK(status.st_mode) and not is_own and os.access(path, os.W_OK)


def can_change(path: str, symlinks: int = 0) -> bool:
    """Return True if this user can write or create `path`, or replace any folder or symlink on the way to it."""
    if not os.path.isabs(path):
        return True  # it depends on the server's working folder
    folder = "/"
    steps = [step for step in path.split("/") if step]
    for index, step in enumerate(steps):
        current = os.path.normpath(os.path.join(folder, step))
        try:
            status = os.lstat(current)
        except OSError:
            return _can_write(folder)
        if step not in (".", "..") and _can_replace(folder, current, status):
            return True
        if stat.S_ISLNK(status.st_mode):
            onward = os.path.join(folder, os.readlink(current), *steps[index + 1 :])
            return symlinks < _MAX_SYMLINKS and can_change(onward, symlinks + 1)
        folder = current
    return _can_write(folder)


def _can_write(path: str) -> bool:
    """Return True if this user can write `path`, or owns it and so could make it writable."""
    try:
        is_ours = os.stat(path).st_uid == os.getuid()
        return os.access(path, os.W_OK) or (is_ours and not os.statvfs(path).f_flag & os.ST_RDONLY)
    except OSError:
        return False


def _is_at_home(path: str, home: str) -> bool:
    return within(os.path.abspath(path), home) or within(os.path.realpath(path), os.path.realpath(home))


def _listed(names: Iterable[str]) -> str:
    """Format the first few distinct names for a message."""
    return some_of(list(dict.fromkeys(names)), _MAX_LISTED)


def _can_replace(folder: str, path: str, status: os.stat_result) -> bool:
    if not _can_write(folder) or os.path.ismount(path):
        return False
    parent = os.stat(folder)
    return not parent.st_mode & stat.S_ISVTX or os.getuid() in (0, parent.st_uid, status.st_uid)
