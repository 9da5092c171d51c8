"""What each operation does, one module for each area."""

from collections.abc import Awaitable, Callable
from typing import Any

from ...api import operations as ops
from . import commands, doctor, kernels, lifecycle, mounts, review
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
        _pair(ops.RUN_KERNEL, kernels.run),
        _pair(ops.SIGNAL_KERNEL, kernels.send_signal),
        _pair(ops.DOCTOR, doctor.diagnose),
    ]
)
