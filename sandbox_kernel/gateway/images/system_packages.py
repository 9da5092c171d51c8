"""Installing system packages in a builder box, which becomes a sandbox's next image.

A guest may ask for this. So no Containerfile is involved and nothing is pulled, and all that the guest chooses is
the packages' names. The builder has the sandbox's network, runtime and limits, and none of its files.
"""

import contextlib
import secrets
from collections.abc import AsyncIterator
from dataclasses import replace

from ...aio import to_thread_uncancellable
from ...api.paths import digest
from ...engines import BoxSpec, Progress
from ...errors import SandboxError
from ...planning import Plan, agent_bundle, start_timeout
from ...wire.aio import Channel
from ...wire.mux import ProtocolError
from ..box.boot import BoxHost
from ..box.connection import AgentConnection
from ..network.guest_config import GuestConfigSender
from ..network.network import Network
from ..sandbox.sandbox import Sandbox
from . import build_network
from .image_store import DERIVED, ImageMetadata, ImageStore

MAX_INSTALLS = 32
"""On top of one another. Each is a layer, and Docker stacks about 125."""
MAX_PER_FOLDER = 32


class Derivation:
    def __init__(self, shelf: ImageStore, sandbox: Sandbox, connection: AgentConnection, plan: Plan) -> None:
        """Blocks."""
        self.shelf, self.name, self._sandbox, self._plan = shelf, DERIVED + secrets.token_hex(6), sandbox, plan
        image, folder = plan.settings.profile.image, digest(plan.workspace.path)
        if (parent := shelf.images.find(image)) is None or parent.id != shelf.images.image_of(connection.box).id:
            message = f"The image {image} has been removed or built again since this sandbox started."
            raise SandboxError("image_missing", message, "Save a snapshot and restore it, which moves to the new one.")
        shelf.reclaim()
        earlier = shelf.about(parent) if image.startswith(DERIVED) else None
        self.base = sandbox.layer.base_image or (earlier.base if earlier else image)
        self._parent = parent
        self._about = ImageMetadata(name=self.name, kind="derived", base=self.base, folder=folder, installs=1)
        if earlier:
            self._about.installs, self._about.grown = earlier.installs + 1, earlier.grown
        others = [kept.about for kept in shelf.all() if kept.about.folder == folder and kept.about.name != image]
        self.room = plan.disk - self._about.grown - sum(other.grown for other in others)
        if self._about.installs > MAX_INSTALLS:
            message = f"This sandbox has had {MAX_INSTALLS} installs of system packages, which is the limit."
            raise SandboxError("too_many", message, "Reset it and install them all at once, or use `image build`.")
        if len(others) >= MAX_PER_FOLDER:
            message = f"This workspace's snapshots and sandboxes keep {MAX_PER_FOLDER} images, which is the limit."
            raise SandboxError("too_many", message, "Delete some snapshots. `jupyter sandbox image list` names them.")

    @contextlib.asynccontextmanager
    async def builder(self, host: BoxHost, progress: Progress) -> AsyncIterator[AgentConnection]:
        sandbox, plan, own = self._sandbox, self._plan, self._plan.box.spec

        async def accept(channel: Channel, label: str) -> None:
            service, _, argument = label.partition(" ")
            if service not in Network.SERVICES:
                raise ProtocolError("a builder asked for more than the network")
            await sandbox.feature(Network).serve(channel, service, argument)

        command = own.command[0], "-B", *own.command[1:]
        spec = BoxSpec(self._parent.id, own.runtime, command, (), (), (), own.limits, builder=True)
        site = replace(self.shelf.site, box=f"{sandbox.identity.id}-builder-{secrets.token_hex(3)}")
        async with contextlib.AsyncExitStack() as stack:
            async with start_timeout(plan):
                greeting = host.agent_bundle, agent_bundle.READY
                box = await host.engines.boot(self.shelf.images.engine, spec, site, greeting, progress)
                stack.push_async_callback((connection := AgentConnection(box, accept, own.limits)).stop)
                await connection.ask("build", {})
            delivery = GuestConfigSender(connection)
            await delivery.send(
                await to_thread_uncancellable(build_network.parcel, sandbox.feature(Network), {}, self._parent.env)
            )
            await delivery.arrived()
            yield connection

    def keep(self, builder: AgentConnection) -> None:
        """Blocks."""
        images = self.shelf.images
        if not (written := images.written_bytes(builder.box)):
            hint = "With gVisor, give runsc the option --overlay2=none."
            raise SandboxError("build_failed", "The runtime keeps what was installed to itself.", hint)
        self._about.grown += written
        images.save_builder(builder.box, self._parent, self.name, self.shelf.labels(self._about))
