"""The one place that knows all of a sandbox's features, and their order."""

from collections.abc import Callable
from dataclasses import dataclass

from ..store.history import NetLog
from .box.exits import ExitReason
from .children.tree import SandboxTree
from .commands.history import RunHistory
from .files.mirror import FolderMirrors
from .heap import HeapTrimmer
from .kernels.notebook import Kernels
from .lifecycle.lifetime import Lifetime
from .lifecycle.moves import MoveFollower
from .monitor.disk import DiskMeter
from .monitor.monitor import BoxMonitor
from .network.network import InheritedPolicy, Network
from .pool.warm_box import WarmBox
from .pool.warm_start import WarmBudget, WarmStart
from .ports.port_forwards import PortForwards
from .sandbox.feature import Feature
from .sandbox.sandbox import Sandbox
from .snapshots.checkpoints import Checkpoints
from .snapshots.kept_layer import RemoteLayerKeeper
from .telemetry.telemetry import SandboxTelemetry, Telemetry
from .workspace_sync.scheduler import WorkspaceSync


@dataclass(frozen=True)
class SharedServices:
    """The parts of the gateway that the features of all its sandboxes use."""

    net_log: NetLog
    telemetry: Telemetry
    warm_budget: WarmBudget
    heap_trimmer: HeapTrimmer
    tree: SandboxTree
    after_policy_change: Callable[[], int]
    """Applies a change of one sandbox's rules to the others. Returns how many connections that closed."""
    begin_destroy: Callable[[Sandbox, ExitReason], object]


def create_features(
    services: SharedServices, warm_box: WarmBox | None, inherited: InheritedPolicy | None, sandbox: Sandbox
) -> list[Feature]:
    """Create the features of a new sandbox, in the order in which their hooks are called.

    `warm_box` is the box that the pool has for it, if any. `inherited` is a child's share of its parent's policy.
    """
    disk = DiskMeter()
    network = Network(sandbox, services.net_log, services.after_policy_change, inherited)
    sync = WorkspaceSync(sandbox, disk)
    warm_start = WarmStart(sandbox, network, services.warm_budget, warm_box)
    return [
        # First, so that a quota refuses before anything starts, and so that it ends last, with every event recorded.
        SandboxTelemetry(services.telemetry, sandbox, network, disk),
        # Files are protected and measured before anything is sent to a box or run in it.
        BoxMonitor(sandbox, disk, sync.measure_now),
        MoveFollower(sandbox),
        RemoteLayerKeeper(sandbox.layers, sandbox.notices),
        sync,
        network,
        warm_start,
        # A replacement's kernel needs its network settings.
        Kernels(sandbox, warm_start),
        # A checkpoint needs the synced workspace.
        Checkpoints(sandbox),
        RunHistory(),
        PortForwards(sandbox.identity.name, network.ingress, sandbox.touch),
        FolderMirrors(),
        Lifetime(sandbox, services.tree, services.begin_destroy),
        services.heap_trimmer,
    ]
