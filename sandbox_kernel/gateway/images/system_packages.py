"""Installing system packages in a builder box, which is then saved as the sandbox's next image.

A guest may ask for this. So no Containerfile is involved, nothing is pulled, and the guest chooses only the packages'
names. The builder has the sandbox's network, runtime and limits, and none of its files.
"""

import contextlib
import logging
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

log = logging.getLogger(__name__)

MAX_INSTALLS = 32
"""The most installs on top of one another. Each adds an image layer, and Docker allows about 125."""
MAX_PER_FOLDER = 32


class DerivedImageBuild:
    """One install of system packages, which makes a derived image."""

    def __init__(self, store: ImageStore, sandbox: Sandbox, connection: AgentConnection, plan: Plan) -> None:
        """Check the limits, and name the new image. Blocks."""
        self.store = store
        self.name = DERIVED + secrets.token_hex(6)
        self._sandbox = sandbox
        self._plan = plan
        image = plan.settings.profile.image
        folder = digest(plan.workspace.path)
        parent = store.images.find(image)
        if parent is None or parent.id != store.images.image_of(connection.box).id:
            message = f"The image {image} has been removed or built again since this sandbox started."
            raise SandboxError("image_missing", message, "Save a snapshot and restore it, which moves to the new one.")
        store.reclaim()
        earlier = store.metadata_of(parent) if image.startswith(DERIVED) else None
        self.base = sandbox.layer.base_image or (earlier.base if earlier else image)
        self._parent = parent
        self._metadata = ImageMetadata(name=self.name, kind="derived", base=self.base, folder=folder, installs=1)
        if earlier:
            self._metadata.installs = earlier.installs + 1
            self._metadata.grown = earlier.grown
        others = [
            stored.metadata
            for stored in store.all()
            if stored.metadata.folder == folder and stored.metadata.name != image
        ]
        self.free_bytes = plan.disk - self._metadata.grown - sum(other.grown for other in others)
        if self._metadata.installs > MAX_INSTALLS:
            message = f"This sandbox has had {MAX_INSTALLS} installs of system packages, which is the limit."
            raise SandboxError("too_many", message, "Reset it and install them all at once, or use `image build`.")
        if len(others) >= MAX_PER_FOLDER:
            message = f"This workspace's snapshots and sandboxes keep {MAX_PER_FOLDER} images, which is the limit."
            raise SandboxError("too_many", message, "Delete some snapshots. `jupyter sandbox image list` names them.")

    @contextlib.asynccontextmanager
    async def builder(self, host: BoxHost, progress: Progress) -> AsyncIterator[AgentConnection]:
        """Run a builder box on the sandbox's current image, and yield the connection to it."""
        sandbox = self._sandbox
        plan = self._plan
        own = plan.box.spec

        async def accept(channel: Channel, label: str) -> None:
            service, _, argument = label.partition(" ")
            if service not in Network.SERVICES:
                raise ProtocolError("a builder asked for more than the network")
            await sandbox.feature(Network).serve(channel, service, argument)

        command = own.command[0], "-B", *own.command[1:]
        spec = BoxSpec(self._parent.id, own.runtime, command, (), (), (), own.limits, builder=True)
        box_context = replace(self.store.box_context, box=f"{sandbox.identity.id}-builder-{secrets.token_hex(3)}")
        async with contextlib.AsyncExitStack() as stack:
            async with start_timeout(plan):
                greeting = host.agent_bundle, agent_bundle.READY
                box = await host.engines.boot(self.store.images.engine, spec, box_context, greeting, progress)
                connection = AgentConnection(box, accept, own.limits)
                stack.push_async_callback(connection.stop)
                log.debug("Started a builder box for the image %s", self.name)
                await connection.ask("build", {})
            sender = GuestConfigSender(connection)
            await sender.send(
                await to_thread_uncancellable(build_network.step_config, sandbox.feature(Network), {}, self._parent.env)
            )
            await sender.wait_for_listeners()
            yield connection

    def save(self, builder: AgentConnection) -> None:
        """Save the builder's files as the new image. Blocks."""
        images = self.store.images
        written = images.written_bytes(builder.box)
        if not written:
            hint = "With gVisor, give runsc the option --overlay2=none."
            raise SandboxError("build_failed", "The runtime does not let the engine save what was installed.", hint)
        self._metadata.grown += written
        images.save_builder(builder.box, self._parent, self.name, self.store.labels(self._metadata))
