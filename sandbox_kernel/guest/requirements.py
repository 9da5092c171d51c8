"""Finding what the sandbox's own packages need of the image's, and no longer get."""

from __future__ import annotations

import contextlib
import json
import sysconfig
from importlib import metadata


def report(changed: list[str]) -> None:
    """Only these of the image's packages are looked at: what was unmet from the start is the user's choice."""
    from packaging.requirements import InvalidRequirement, Requirement  # ipykernel needs it too
    from packaging.utils import canonicalize_name

    unmet = []
    for own in metadata.distributions(path=[sysconfig.get_path("purelib")]):
        for line in own.requires or ():
            with contextlib.suppress(InvalidRequirement):
                needed = Requirement(line)
                applies = not needed.marker or needed.marker.evaluate({"extra": ""})
                if applies and canonicalize_name(needed.name) in changed:
                    found = next(iter(metadata.distributions(name=needed.name)), None)
                    if not (found and needed.specifier.contains(found.version, prereleases=True)):
                        now = f"is now {found.version}" if found else "has gone"
                        unmet.append(f"{own.metadata['Name']} needs {needed.name}{needed.specifier}, which {now}")
    print(json.dumps(unmet))
