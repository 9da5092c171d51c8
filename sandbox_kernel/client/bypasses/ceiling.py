"""Whether the settings state a policy, and keep it out of the user's hands."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...api.lifecycle import Bypass
from ...errors import SandboxError
from ...hostfs.settings_files import in_order, system_files
from ...policy import schema, settings
from .facts import Facts
from .rights import can_change, is_at_home, listed

SYSTEM_FILE = "/etc/jupyter/sandbox.toml"


@dataclass(frozen=True)
class Files:
    own: Sequence[schema.SettingsFile]
    """Those in the user's home folder."""
    given: Sequence[schema.SettingsFile]
    """The rest, weakest first."""
    faults: Sequence[SandboxError]
    """In the rest."""

    def ceilings(self, key: str) -> list[Any]:
        """The administrator's."""
        return [file.sections["ceiling"][key] for file in self.given if key in file.sections.get("ceiling", {})]


def read_files(facts: Facts) -> Files:
    files: list[schema.SettingsFile] = []
    faults: list[SandboxError] = []
    for path in in_order(facts.settings):
        try:
            files += filter(None, [_read(path)])
        except SandboxError as error:
            faults += [] if is_at_home(path, facts.home) else [error]
    own = [file for file in files if is_at_home(file.path, facts.home)]
    return Files(own, [file for file in files if file not in own], faults)


def is_set_by_an_administrator(facts: Facts) -> bool:
    """Anybody may keep a ceiling for themselves, in a file that they can change."""
    capping = (file.path for file in read_files(facts).given if file.sections.get("ceiling"))
    return any(path in system_files() or not can_change(path) for path in capping)


def check(facts: Facts, files: Files) -> Iterator[Bypass]:
    for fault in files.faults:
        yield Bypass("settings", f"The policy cannot be judged. {fault.message}", fault.hint)
    if not any(file.sections.get("ceiling") for file in files.given):
        yield Bypass(
            "ceiling",
            "No administrator's file has a ceiling, so a user may ask for any network and any limits.",
            f"Add `[ceiling]` to {SYSTEM_FILE}, with `allow_net` and the limits.",
        )
    elif not (any(map(_is_narrow, files.ceilings("allow_net"))) or _all_run_on_the_shared_gateway(files)):
        yield Bypass(
            "ceiling-network",
            "The ceiling does not bound the network, so a user may allow any host.",
            f'List the hosts as `allow_net` under `[ceiling]` in {SYSTEM_FILE}, with no "*".',
        )
    present = [file.path for file in files.given]
    if paths := [path for path in present if can_change(path)]:
        yield Bypass(
            "ceiling-file",
            f"A user can change or remove {listed(paths)}.",
            "Give the file, and every folder above it, to root, and let nobody else write them.",
        )
    if paths := [path for path in facts.settings if path not in present and can_change(path)]:
        yield Bypass(
            "user-settings",
            f"A user's own settings are read, from {listed(paths)}. They cannot raise the ceiling, but they can mount "
            "any folder that the user can read, and a secret's from_command runs outside the sandbox.",
            f'Add `"JUPYTER_SANDBOX_CONFIG": "{SYSTEM_FILE}"` to `c.Spawner.environment`.',
        )


def _read(path: str) -> schema.SettingsFile | None:
    if not os.path.lexists(path):
        return None
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return schema.parse(path, file.read(schema.MAX_FILE_BYTES + 1))
    raise SandboxError("bad_settings", f"Cannot read {listed([path])}.", "Make it readable, or remove it.")


def _is_narrow(rules: schema.Entries) -> bool:
    return all(isinstance(rule, str) or rule.target != "*" for rule in rules)


def _all_run_on_the_shared_gateway(files: Files) -> bool:
    """That has a ceiling of its own. A request may name any profile, and any region."""
    profiles = {schema.DEFAULT_PROFILE}.union(*(file.profiles for file in files.given))
    try:
        resolved = [settings.resolve(files.given, profile, {}) for profile in profiles]
    except SandboxError:
        return False
    return all(one.shared and not one.regions for one in resolved)
