"""What each operation does, one module for each area."""

from ...api import operations as ops
from . import (
    code,
    commands,
    creation,
    doctor,
    files,
    insight,
    jobs,
    kernels,
    lifecycle,
    mounts,
    net_log,
    network,
    review,
    secrets,
    setup,
    transfers,
    variables,
)
from .call import Call, Client, pair

__all__ = ["HANDLERS", "Call", "Client"]

HANDLERS = dict(
    [
        pair(ops.PING, lifecycle.ping),
        pair(ops.VARIABLES, lifecycle.variables),
        pair(ops.CREATE, creation.create),
        pair(ops.RECONFIGURE, lifecycle.reconfigure),
        pair(ops.LIST, lifecycle.list_all),
        pair(ops.STATUS, lifecycle.status),
        pair(ops.DESTROY, lifecycle.destroy),
        pair(ops.STOP, lifecycle.stop),
        pair(ops.NARROW, lifecycle.narrow),
        pair(ops.EXTEND, lifecycle.extend),
        pair(ops.RESET, lifecycle.reset),
        pair(ops.SHARE, lifecycle.share),
        pair(ops.UNSHARE, lifecycle.unshare),
        *(entry for area in (commands, jobs, code, variables, files, setup, insight) for entry in area.HANDLERS),
        *transfers.HANDLERS,
        pair(ops.DIFF, review.diff),
        pair(ops.APPLY, review.apply),
        pair(ops.DISCARD, review.discard),
        pair(ops.MOUNT, mounts.change),
        pair(ops.NET_STATUS, network.status),
        pair(ops.NET_LOG, net_log.read),
        pair(ops.NET_SUGGEST, net_log.suggest),
        pair(ops.NET_REQUEST, network.ask),
        pair(ops.NET_GRANT, network.grant),
        pair(ops.NET_REJECT, network.reject),
        pair(ops.NET_GRANTS, network.grants),
        pair(ops.NET_ALLOW, network.allow),
        pair(ops.NET_DENY, network.deny),
        pair(ops.NET_REVOKE, network.revoke),
        pair(ops.NET_LOCK, network.lock),
        pair(ops.SECRETS_LIST, secrets.list_all),
        pair(ops.SECRETS_SET, secrets.set_one),
        pair(ops.SECRETS_UNSET, secrets.unset),
        pair(ops.RUN_KERNEL, kernels.run),
        pair(ops.SIGNAL_KERNEL, kernels.send_signal),
        pair(ops.DOCTOR, doctor.diagnose),
    ]
)
