"""The table of handlers, gathered from each feature."""

from .children import ops as children_ops
from .commands import git_ops, install_ops, job_ops
from .commands import ops as commands_ops
from .files import ops as files_ops
from .files import review_ops, transfer_ops
from .images import ops as images_ops
from .kernels import ops as kernels_ops
from .lifecycle import create_ops, gateway_ops
from .lifecycle import ops as lifecycle_ops
from .network import env_ops
from .network import ops as network_ops
from .ports import ops as ports_ops
from .snapshots import clone_ops, store_ops
from .snapshots import ops as snapshots_ops
from .telemetry import ops as telemetry_ops

_MODULES = (
    children_ops,
    clone_ops,
    commands_ops,
    create_ops,
    env_ops,
    files_ops,
    gateway_ops,
    git_ops,
    images_ops,
    install_ops,
    job_ops,
    kernels_ops,
    lifecycle_ops,
    network_ops,
    ports_ops,
    review_ops,
    snapshots_ops,
    store_ops,
    telemetry_ops,
    transfer_ops,
)
HANDLERS = dict(entry for module in _MODULES for entry in module.HANDLERS)
