"""What a Jupyter server will do for its user outside any sandbox."""

import os
from collections.abc import Iterator
from urllib.parse import urlsplit

from ...api.lifecycle import Bypass
from ...policy.folders import outermost, within
from .ceiling import SYSTEM_FILE, Files
from .facts import Facts, Server
from .rights import can_change, is_at_home, listed

_CONFIG = "/etc/jupyter/jupyter_server_config.py"
_SANDBOX_ONLY = f"Set `sandbox_only = true` under `[ceiling]` in {SYSTEM_FILE}, and restart the servers."
_HARMLESS = ("jupyter_ext", "jupyter_server_terminals", "jupyterhub", "jupyterlab", "notebook", "notebook_shim")
"""What these offer is judged by itself. Nothing is known of an extension that is in neither list."""
_HARMFUL = {
    "jupyter_server_proxy": ("server-proxy", "starts programs outside the sandbox, and reaches every local port"),
    "jupyter_lsp": ("language-servers", "runs language servers outside the sandbox, on the user's files and settings"),
    "jupyterlab_jupytext": ("jupytext", "runs any .jupytext.py that it finds beside a notebook, outside the sandbox"),
}


def check(facts: Facts, files: Files) -> Iterator[Bypass]:
    if facts.server:
        yield from _running_code(facts.server, files)
        yield from _extensions(facts.server)
        yield from _users_files(facts, facts.server)
    elif facts.base_url:
        yield Bypass(
            "extension",
            "The server runs without the sandbox's extension, or with an older one. Nothing then enforces "
            "sandbox_only, and the rest of the server's configuration cannot be judged.",
            f"{_switch('jupyter_ext', True)} If that is there, the server's log says why the extension did not load.",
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


def _running_code(server: Server, files: Files) -> Iterator[Bypass]:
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


def _extensions(server: Server) -> Iterator[Bypass]:
    for module in server.extensions:
        if module.partition(".")[0] not in _HARMLESS:
            name, does = _HARMFUL.get(module, ("other-extension", "may run programs or reach files for the user"))
            shown = listed([module])
            yield Bypass(name, f"The server extension {shown} {does}.", _switch(shown, False))


def _switch(extension: str, is_on: bool) -> str:
    return f'Add `c.ServerApp.jpserver_extensions.update({{"{extension}": {is_on}}})` to {_CONFIG}.'


def _users_files(facts: Facts, server: Server) -> Iterator[Bypass]:
    if folders := [path for path in server.config_folders if is_at_home(path, facts.home) and can_change(path)]:
        yield Bypass(
            "user-config",
            f"The server runs the configuration in {listed(folders)}. A user can run any code there, or turn the "
            "sandbox's extension off.",
            "Set `c.Spawner.disable_user_config = True`.",
        )
    root = os.path.realpath(server.root)
    kept = map(os.path.realpath, (facts.home, *facts.settings, *facts.private))
    if exposed := outermost(path for path in kept if within(path, root)):
        message = f"The server's root holds {listed(exposed)}, and so the user's settings and state. "
        message += (
            "Jupyter lets the user write them."
            if server.allows_hidden
            else "Jupyter hides most of those, but a sandbox that starts in a hidden folder can write there."
        )
        yield Bypass("root", message, 'Set `c.Spawner.notebook_dir = "~/work"`, and create that folder.')


def _has_own_domain(facts: Facts) -> bool:
    """Without per-user domains, the callback has no host, or the Hub's."""
    own, hubs = (facts.variables.get(name, "") for name in ("JUPYTERHUB_OAUTH_CALLBACK_URL", "JUPYTERHUB_HOST"))
    try:
        return urlsplit(own).hostname not in (None, urlsplit(hubs).hostname)
    except ValueError:
        return False
