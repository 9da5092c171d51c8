"""How the image differs from the environment, for people to read."""

from collections.abc import Sequence

import msgspec

from ...text import printable
from .inventory import Inventory

_REASONS = {
    "absent": "the package index has no build of this version for Linux",
    "broken": "it failed to build or install",
    "slow": "it took more than 15 minutes to build",
}


class Outcome(msgspec.Struct):
    """As install.py writes it. The packages' own code has run by then, so it is only ever shown."""

    failed: dict[str, str]
    installed: dict[str, str]


def describe(found: Inventory, outcome: Outcome, missing_tools: Sequence[str]) -> list[str]:
    reasons = dict(found.skipped)
    for name, kind in outcome.failed.items():
        if name in found.wanted:
            reasons[name] = (kind == "absent" and found.doubts.get(name)) or _REASONS.get(kind, _REASONS["broken"])
    for name, version in found.wanted.items():
        if name not in reasons and version != found.versions[name]:
            reasons[name] = "a build of its own, which no public index has"
    rows = [(name, "", "the base image lacks it, and has no apt source") for name in missing_tools]
    for name, reason in sorted(reasons.items()):
        instead = f" (the image has {outcome.installed[name]})" if name in outcome.installed else ""
        rows.append((name, found.versions[name], reason + instead))
    lines = [f"Installed {len(found.wanted.keys() - reasons.keys())} packages in the versions that you have."]
    if rows:
        labels = [printable(f"{name} {version}".strip(), 60) for name, version, _ in rows]
        width = max(map(len, labels))
        lines.append(f"Skipped {len(rows)}:")
        lines += [f"  {label:{width}}  {printable(row[2], 200)}" for label, row in zip(labels, rows, strict=True)]
    return lines
