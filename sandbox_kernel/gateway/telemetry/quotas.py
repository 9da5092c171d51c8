"""What a quota does to a running box. Each gateway does this for its own, from the totals of all."""

import math

from ...policy.network import Denial
from ...policy.quotas import QuotaStatus
from .usage import UsageAccount

_SLACK = 4 << 20
"""What a box may still write when storage is used up, so that it can start and clean up."""


def report(account: UsageAccount, standing: QuotaStatus) -> None:
    quota = standing.quota
    account.sandbox.record("limit-exceeded", limit="quota", quota=quota.name, value=quota.limit, message=standing.cause)


def ration_egress(account: UsageAccount, quota_statuses: list[QuotaStatus], counted: int) -> None:
    """`counted` is how much of its own traffic is in those standings."""
    gate = account.gate
    tightest = min((s for s in quota_statuses if s.quota.name == "egress"), key=lambda s: s.left, default=None)
    gate.allowance = counted + tightest.left if tightest else math.inf
    if tightest:
        spent = QuotaStatus(tightest.quota, tightest.quota.limit, tightest.renews)
        gate.when_spent = Denial("quota", spent.cause, spent.hint)


def enforce(account: UsageAccount, quota_statuses: list[QuotaStatus]) -> None:
    if not (sampler := account.running):
        return
    disk = account.disk
    if any(standing.quota.name != "egress" for standing in quota_statuses):
        sampler.connection.activity.mark_active()  # these cannot wait for a quiet box's turn
    for standing in quota_statuses:
        name = standing.quota.name
        if name == "storage":
            disk.look_soon()
            sampler.disk_mark = disk.used if standing.left else min(disk.used, sampler.disk_mark)
        is_to_blame = name != "egress" and (name != "storage" or disk.used > sampler.disk_mark + _SLACK)
        if is_to_blame and not standing.left and sampler.connection.alive:
            report(account, standing)
            sampler.connection.end(standing.cause)
