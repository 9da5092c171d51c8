"""Finding the requirements of the layer's packages that the image no longer meets."""

from __future__ import annotations

import contextlib
import json
import sysconfig
from importlib import metadata


def report(changed: list[str]) -> None:
    """Print, as JSON, a sentence for each unmet requirement on one of the `changed` packages of the image.

    Other requirements are not checked: one that was unmet from the start is the user's own choice.
    """
    from packaging.requirements import InvalidRequirement, Requirement  # ipykernel needs it too
    from packaging.utils import canonicalize_name

    unmet = []
    for package in metadata.distributions(path=[sysconfig.get_path("purelib")]):
        for line in package.requires or ():
            with contextlib.suppress(InvalidRequirement):
                requirement = Requirement(line)
                applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
                if applies and canonicalize_name(requirement.name) in changed:
                    installed = next(iter(metadata.distributions(name=requirement.name)), None)
                    if not (installed and requirement.specifier.contains(installed.version, prereleases=True)):
                        state = f"is now {installed.version}" if installed else "has gone"
                        unmet.append(
                            f"{package.metadata['Name']} needs {requirement.name}{requirement.specifier}, which {state}"
                        )
    print(json.dumps(unmet))
