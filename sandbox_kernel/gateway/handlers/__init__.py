"""What each operation does, one module for each area. Each pairs its own with their operations, in `HANDLERS`."""

from ..call import Call, Client
from ..files import ops as files
from ..files import review_ops, transfer_ops
from ..ports import handlers
from . import (
    archives,
    clones,
    code,
    commands,
    creation,
    daemon,
    doctor,
    events,
    family,
    git,
    images,
    insight,
    install,
    jobs,
    kernels,
    lifecycle,
    links,
    mounts,
    net_log,
    network,
    secrets,
    snapshots,
    ssh,
    variables,
    volumes,
)

__all__ = ["HANDLERS", "Call", "Client"]

_AREAS = (
    archives,
    clones,
    code,
    commands,
    creation,
    daemon,
    doctor,
    events,
    handlers,
    family,
    files,
    git,
    images,
    insight,
    install,
    jobs,
    kernels,
    lifecycle,
    links,
    mounts,
    net_log,
    network,
    handlers,
    review_ops,
    secrets,
    snapshots,
    ssh,
    transfer_ops,
    variables,
    volumes,
)
HANDLERS = dict(entry for area in _AREAS for entry in area.HANDLERS)
