"""A script that prints a Python's installed packages as JSON. That Python runs it, and may be as old as 3.9."""

import json
import os
import site
import sys
from importlib import metadata


def main() -> None:
    folders = {os.path.realpath(path) for path in (*site.getsitepackages(), site.getusersitepackages())}
    packages = []
    for distribution in metadata.distributions(path=list(filter(None, sys.path))):
        try:
            fields = distribution.metadata
            packages.append(
                {
                    "name": fields["Name"] or "",
                    "version": fields["Version"] or "",
                    "installer": (distribution.read_text("INSTALLER") or "").strip(),
                    "origin": distribution.read_text("direct_url.json") or "",
                    "is_in_site": os.path.realpath(str(distribution.locate_file(""))) in folders,
                    "systems": [text for text in fields.get_all("Classifier") or () if text.startswith("Operating")],
                }
            )
        except (OSError, ValueError, TypeError, LookupError):  # the remains of a broken install
            packages.append({"name": os.path.basename(str(getattr(distribution, "_path", "")))})
    version = ".".join(map(str, sys.version_info[:2]))
    print("\n" + json.dumps({"version": version, "prefix": sys.prefix, "packages": packages}))


if __name__ == "__main__":
    main()
