"""Enforcing quotas on running boxes. Each gateway does this for its own boxes, from the totals of all gateways."""

import logging
import math

from ...policy.network import Denial
from ...policy.quotas import QuotaStatus
from .usage import UsageAccount

log = logging.getLogger(__name__)

_SLACK = 4 << 20
"""How much a box may still write when storage is used up, so that it can start and delete files."""


def report(account: UsageAccount, status: QuotaStatus) -> None:
    quota = status.quota
    account.sandbox.record("limit-exceeded", limit="quota", quota=quota.name, value=quota.limit, message=status.cause)


def ration_egress(account: UsageAccount, quota_statuses: list[QuotaStatus], counted: int) -> None:
    """Set how much more traffic the sandbox's gate may carry. `counted` is its own traffic in those statuses."""
    gate = account.gate
    tightest = min((s for s in quota_statuses if s.quota.name == "egress"), key=lambda s: s.left, default=None)
    gate.allowance = counted + tightest.left if tightest else math.inf
    if tightest:
        spent = QuotaStatus(tightest.quota, tightest.quota.limit, tightest.renews)
        gate.when_spent = Denial("quota", spent.cause, spent.hint)


def enforce(account: UsageAccount, quota_statuses: list[QuotaStatus]) -> None:
    """End the box if a quota is used up. The gate enforces egress, and storage ends only a box that keeps writing."""
    if not (sampler := account.running):
        return
    disk = account.disk
    if any(status.quota.name != "egress" for status in quota_statuses):
        sampler.connection.activity.mark_active()  # these quotas need readings sooner than an idle box gets them
    for status in quota_statuses:
        name = status.quota.name
        if name == "storage":
            disk.look_soon()
            sampler.disk_mark = disk.used if status.left else min(disk.used, sampler.disk_mark)
        is_to_blame = name != "egress" and (name != "storage" or disk.used > sampler.disk_mark + _SLACK)
        if is_to_blame and not status.left and sampler.connection.alive:
            log.debug("Ending the box, because the %s quota is used up", name)
            report(account, status)
            sampler.connection.end(status.cause)
