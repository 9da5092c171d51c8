"""The variables to write into a printed configuration, since a desktop client or an editor passes on few of its own."""

import os

_PLACES = (
    *("JUPYTER_SANDBOX_CONFIG", "JUPYTER_SANDBOX_HOME", "JUPYTER_SANDBOX_RUNTIME_DIR"),
    *("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "XDG_DATA_HOME"),
)
_ENGINE = (
    *("DOCKER_HOST", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY", "DOCKER_CONTEXT", "DOCKER_CONFIG"),
    *("XDG_RUNTIME_DIR", "KUBECONFIG"),
)


def of_places() -> dict[str, str]:
    """Those that lead to the user's settings and sandboxes, with full paths."""
    found = {name: os.path.abspath(os.path.expanduser(os.environ[name])) for name in _PLACES if os.environ.get(name)}
    if folders := [os.path.abspath(path) for path in os.environ.get("JUPYTER_CONFIG_PATH", "").split(":") if path]:
        found["JUPYTER_CONFIG_PATH"] = ":".join(folders)
    return found


def of_engines() -> dict[str, str]:
    """Those that choose the daemon or the cluster."""
    return {name: os.environ[name] for name in _ENGINE if os.environ.get(name)}
