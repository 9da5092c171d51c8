"""Prints what a Python has installed, as JSON. That Python runs this text, and may be as old as 3.9."""

import json
import os
import site
import sys
from importlib import metadata


def main() -> None:
    folders = {os.path.realpath(path) for path in (*site.getsitepackages(), site.getusersitepackages())}
    packages = []
    for found in metadata.distributions(path=list(filter(None, sys.path))):
        try:
            about = found.metadata
            packages.append(
                {
                    "name": about["Name"] or "",
                    "version": about["Version"] or "",
                    "installer": (found.read_text("INSTALLER") or "").strip(),
                    "origin": found.read_text("direct_url.json") or "",
                    "is_in_site": os.path.realpath(str(found.locate_file(""))) in folders,
                    "systems": [text for text in about.get_all("Classifier") or () if text.startswith("Operating")],
                }
            )
        except (OSError, ValueError, TypeError, LookupError):  # what a broken install leaves
            packages.append({"name": os.path.basename(str(getattr(found, "_path", "")))})
    version = ".".join(map(str, sys.version_info[:2]))
    print("\n" + json.dumps({"version": version, "prefix": sys.prefix, "packages": packages}))


if __name__ == "__main__":
    main()
