"""What a client must send of its environment before a plan can be made: variables, and the values of secrets."""

import os
from collections.abc import Mapping

from .. import engines
from ..api.lifecycle import RequiredEnv
from ..api.messages import Caller
from ..egress import presets, trust
from ..hostfs.settings_files import load_settings
from ..policy import hub
from ..store.write_history import GuestWriteHistory
from . import caches, environment, gpus, interpreters, secrets
from .remote_settings import HUB_VARIABLES


def wanted_variables(
    caller: Caller, profile: str, marks: GuestWriteHistory, overrides: Mapping[str, object]
) -> RequiredEnv:
    """A trailing * stands for any ending."""
    settings, _ = load_settings(caller, profile, overrides, marks)
    groups = engines.VARIABLES, interpreters.VARIABLES, presets.VARIABLES, trust.VARIABLES, environment.COPIED
    proxy = [settings.proxy] if isinstance(settings.proxy, str) else []
    prefix = os.path.dirname(os.path.dirname(caller.python))
    where = presets.PresetContext(caller.home, prefix, {}, lambda path: not marks.folder_holding(path))
    mentioned = presets.mentioned_variables(settings.profile.allow_net, where)
    of_hub = (*hub.VARIABLES, *(HUB_VARIABLES if settings.shared else ()))
    of_profile = (*settings.profile.pass_env, *gpus.VARIABLES, *(caches.VARIABLES if settings.profile.caches else ()))
    names = [name for group in (*groups, of_profile, proxy, mentioned, of_hub) for name in group]
    return RequiredEnv(names, secrets.sources(settings.profile))
