"""What is known of a process that serves a user, and cannot change while it runs."""

import os
import site
import sys
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from ...api.paths import RuntimePaths
from ..caller import surroundings

VARIABLES = (
    *("JUPYTERHUB_SERVICE_PREFIX", "JUPYTERHUB_HOST", "JUPYTERHUB_OAUTH_CALLBACK_URL", "PATH", "LD_LIBRARY_PATH"),
    *("DOCKER_HOST", "DOCKER_CERT_PATH", "KUBECONFIG", "SHLVL", "PWD", "BASH_ENV"),
)
"""These are written to a file, so none may hold a token."""


class Server(Struct, kw_only=True):
    """As it is with all its extensions loaded."""

    has_terminals: bool
    is_sandbox_only: bool
    extensions: list[str]
    installs_extensions: bool
    host_exporters: list[str]
    """The classes of nbconvert that are on, and would run a notebook's TeX or scripts."""
    root: str
    allows_hidden: bool
    config_folders: list[str]


class Facts(Struct, kw_only=True):
    home: str
    settings: list[str]
    """Where sandbox.toml may be, weakest first."""
    private: list[str]
    """Jupyter's folders, and the sandboxes' state and sockets."""
    prefixes: list[str]
    import_path: list[str]
    user_site: str | None
    """Set if Python reads it."""
    variables: dict[str, str]
    base_url: str | None = None
    """Set if it is a server."""
    server: Server | None = None
    """Set if that server has our extension."""

    @property
    def is_under_a_hub(self) -> bool:
        return "JUPYTERHUB_SERVICE_PREFIX" in self.variables


def of_this_process() -> Facts:
    caller, places = surroundings(), RuntimePaths.locate()
    return Facts(
        home=caller.home,
        settings=caller.settings,
        private=[*caller.jupyter_folders, caller.jupyter_runtime, str(places.state), str(places.runtime)],
        prefixes=list(dict.fromkeys((sys.prefix, sys.base_prefix))),
        # An editable install is found by a hook, and not on the path.
        import_path=list(dict.fromkeys([*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])])),
        user_site=site.getusersitepackages() if site.ENABLE_USER_SITE else None,
        variables=chosen(os.environ),
    )


def chosen(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: variables[name] for name in VARIABLES if name in variables}
