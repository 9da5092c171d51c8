"""Real web frameworks, installed once into the checkout's cache."""

import subprocess
import sys
import zlib
from pathlib import Path

from .daemons import need

CHECKOUT = Path(__file__).parents[2]
NODE_PACKAGES = "vite", "swagger-ui-dist@5"


def install():
    """Return the folder of the apps, whose Python packages are in `python`.

    Call this outside a world, because a world's environment may not reach the registries.
    """
    need("npm")
    folder = CHECKOUT / ".cache" / "apps"
    stamp, wanted = folder / "installed", str(zlib.crc32((CHECKOUT / "pyproject.toml").read_bytes()))
    if not stamp.exists() or stamp.read_text() != wanted:
        pip = [sys.executable, "-m", "uv", "pip", "install", "-q", "--compile-bytecode", "--python", sys.executable]
        subprocess.run([*pip, "--target", folder / "python", "--group", "apps"], cwd=CHECKOUT, check=True)
        subprocess.run(
            ["npm", "install", "--silent", "--ignore-scripts", "--prefix", folder, *NODE_PACKAGES], check=True
        )
        stamp.write_text(wanted)
    return folder
