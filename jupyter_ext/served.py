"""The folder that a server serves."""

import os
from typing import Any


def root_of(server: Any, contents: Any) -> str:
    """The contents manager's own, if it has one, which may differ from the server's."""
    folder: str = getattr(contents, "root_dir", None) or server.root_dir
    return os.path.abspath(folder)
