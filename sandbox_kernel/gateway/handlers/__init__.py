"""What each operation does, one module for each area."""

from collections.abc import Awaitable, Callable
from typing import Any

from ...api import operations as ops
from . import commands, doctor, kernels, lifecycle, mounts, net_log, network, review, secrets
from .call import Call

__all__ = ["HANDLERS", "Call"]

Handler = Callable[[Call, Any], Awaitable[object]]


def _pair(
    operation: ops.Operation[ops.RequestT, ops.ReplyT],
    handler: Callable[[Call, ops.RequestT], Awaitable[ops.ReplyT]],
) -> tuple[str, Handler]:
    """Has the type checker hold each handler to its operation's request and reply."""
    return operation.name, handler


HANDLERS = dict(
    [
        _pair(ops.PING, lifecycle.ping),
        _pair(ops.VARIABLES, lifecycle.variables),
        _pair(ops.CREATE, lifecycle.create),
        _pair(ops.RECONFIGURE, lifecycle.reconfigure),
        _pair(ops.LIST, lifecycle.list_all),
        _pair(ops.STATUS, lifecycle.status),
        _pair(ops.DESTROY, lifecycle.destroy),
        _pair(ops.STOP, lifecycle.stop),
        _pair(ops.EXEC, commands.execute),
        _pair(ops.DIFF, review.diff),
        _pair(ops.APPLY, review.apply),
        _pair(ops.DISCARD, review.discard),
        _pair(ops.MOUNT, mounts.change),
        _pair(ops.NET_STATUS, network.status),
        _pair(ops.NET_LOG, net_log.read),
        _pair(ops.NET_SUGGEST, net_log.suggest),
        _pair(ops.NET_REQUEST, network.ask),
        _pair(ops.NET_GRANT, network.grant),
        _pair(ops.NET_REJECT, network.reject),
        _pair(ops.NET_GRANTS, network.grants),
        _pair(ops.NET_ALLOW, network.allow),
        _pair(ops.NET_DENY, network.deny),
        _pair(ops.NET_REVOKE, network.revoke),
        _pair(ops.NET_LOCK, network.lock),
        _pair(ops.SECRETS_LIST, secrets.list_all),
        _pair(ops.SECRETS_SET, secrets.set_one),
        _pair(ops.SECRETS_UNSET, secrets.unset),
        _pair(ops.RUN_KERNEL, kernels.run),
        _pair(ops.SIGNAL_KERNEL, kernels.send_signal),
        _pair(ops.DOCTOR, doctor.diagnose),
    ]
)
