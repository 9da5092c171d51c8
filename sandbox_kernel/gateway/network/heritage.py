"""What a child has of its parent's network and secrets, as those stand now."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ...egress.vault import Secret
from ...planning import NetworkPlan
from ...policy.rules import RuleEntry

if TYPE_CHECKING:
    from .network import Network


@dataclass(frozen=True)
class Heritage:
    """None is all that the parent has, now or later."""

    parent: "Network"
    allow_net: Sequence[RuleEntry] | None
    secret_names: Collection[str] | None

    def rules(self) -> NetworkPlan:
        """These may allow too much. The parent's policy has the last word on each connection."""
        rules = self.parent.rules
        allowed = rules.allowed(self.parent.amendments) if self.allow_net is None else self.allow_net
        profile = replace(rules.settings.profile, allow_net=tuple(allowed))
        return replace(rules, settings=replace(rules.settings, profile=profile), for_folder=())

    def secrets(self) -> dict[str, Secret]:
        return {
            name: replace(secret, source="its parent")
            for name, secret in self.parent.gate.vault.secrets.items()
            if self.secret_names is None or name in self.secret_names
        }
