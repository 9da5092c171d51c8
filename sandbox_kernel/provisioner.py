"""The kernel provisioner, which maps Jupyter's kernel lifecycle onto a sandbox."""

import asyncio
import os
import secrets
import signal
import sys
from pathlib import Path
from typing import Any, cast

import msgspec
import zmq
from jupyter_client.connect import KernelConnectionInfo
from jupyter_client.provisioning.provisioner_base import KernelProvisionerBase

from .api.kernels import RECONNECT_SECONDS, ConnectionInfo
from .api.paths import RuntimePaths
from .client import SandboxedKernel, read_config
from .client.error_kernel import ErrorKernel
from .errors import SandboxError
from .policy.folders import WORKSPACE, within
from .text import printable

GUARDED = "_sandbox_kernel_guarded"
"""The attribute that the server extension sets on a server whose files it guards."""
_WAIT_SECONDS = 0.5


def new_sockets() -> ConnectionInfo:
    """Choose socket paths that are private to this user, and a new key."""
    return ConnectionInfo(
        transport="ipc",
        ip=str(RuntimePaths.locate().runtime / f"k-{secrets.token_hex(6)}" / "kernel"),
        shell_port=1,
        iopub_port=2,
        stdin_port=3,
        control_port=4,
        hb_port=5,
        key=secrets.token_hex(32),
    )


class SandboxProvisioner(KernelProvisionerBase):
    """The provisioner `sandbox-provisioner`. One object serves a kernel through all its restarts.

    Jupyter's kernel manager calls its methods. The sandbox lasts from the first `launch_kernel` until `cleanup` without
    `restart`.
    """

    def __init__(self, *, kernel_id: str, kernel_spec: Any, parent: Any, **config: Any) -> None:
        super().__init__(kernel_id=kernel_id, kernel_spec=kernel_spec, parent=parent)
        # Jupyter passes the kernelspec's keys as keywords, and would only warn about a misspelt one.
        settings = read_config(config, os.path.join(kernel_spec.resource_dir, "kernel.json"))
        self._kernel = SandboxedKernel(settings, kernel_id, self.log.info, self._warn)
        self._pending_notices: list[str] = []
        # The server notices neither a new path nor a new key after a restart, so both are chosen once.
        self._socket_names = new_sockets()
        self._manager = parent
        self.folder: str | None = None
        """The notebook's folder, from the first launch on."""
        self.failure: SandboxError | None = None
        """Why the last restart could not start a sandbox. An `ErrorKernel` then stands in for the kernel."""
        self._error_kernel: ErrorKernel | None = None
        self._sockets_owner: str | None = None
        """The id of the sandbox that listens on Jupyter's sockets. None if the last launch failed."""
        self._launched = False
        self._is_ending = False

    @property
    def has_process(self) -> bool:
        return self._launched

    async def pre_launch(self, **kwargs: Any) -> dict[str, Any]:
        """Return the launch arguments unchanged.

        The base class would copy the server's environment, and expand the kernelspec's variables from it.
        """
        return {**kwargs, "cmd": list(self.kernel_spec.argv)}

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> KernelConnectionInfo:
        """Start the kernel, and return its connection info once it can take requests.

        Waiting makes a failure one error instead of a loop of restarts. A failure raises SandboxError, except for a
        restart in a server, which returns with an `ErrorKernel` listening.
        """
        sockets = self._sockets()
        self.folder = self.folder or os.path.abspath(kwargs.get("cwd") or os.getcwd())
        env = {**os.environ, **(kwargs.get("env") or {})}
        if "NBGRADER_EXECUTION" in env:  # nothing of one submission may reach the next
            self._kernel.overrides["keep"] = False
        is_batch = "nbclient" in sys.modules and not self._server()
        if is_batch and not self.connection_info:
            from .client.batch_guard import refuse_symlinked_notebooks

            refuse_symlinked_notebooks()
        sockets_owner = self._sockets_owner
        self._sockets_owner = None
        self._close_error_kernel()
        try:
            await self._kernel.start(sockets, self.folder, env, kwargs.get("extra_arguments") or (), self._notices())
        except SandboxError as error:
            if not (self.connection_info and self._server()):
                raise
            self.log.warning("The kernel %s did not restart. %s", self.kernel_id, error)
            self._close_error_kernel()
            self._error_kernel = ErrorKernel(sockets, self.kernel_spec.language, error)
            self.failure = error
        else:
            self._close_error_kernel()  # an overlapping restart may have made one
            self.failure = None
            self._pending_notices = []
            self._sockets_owner = self._kernel.status.id if self._kernel.status else None
        if self.connection_info and (sockets_owner is None or sockets_owner != self._sockets_owner):
            await asyncio.sleep(RECONNECT_SECONDS)
        self._launched = True
        self._is_ending = False
        if is_batch:
            from .client.batch_guard import guard_this_process

            guard_this_process()
        info: Any = {key: value for key, value in msgspec.structs.asdict(sockets).items() if value is not None}
        info["key"] = self._manager.session.key
        self.connection_info = info
        return cast(KernelConnectionInfo, info)

    async def post_launch(self, **kwargs: Any) -> None:
        # When the restarter gives up on a kernel, Jupyter forgets it without calling `cleanup`.
        self._manager.remove_restart_callback(self._kernel.disconnect, "dead")
        self._manager.add_restart_callback(self._kernel.disconnect, "dead")

    async def poll(self) -> int | None:
        """Return None while the kernel runs, and an exit code before launch and after exit.

        During a shutdown, wait briefly for the exit. Jupyter would otherwise sleep for 0.1 s before it asks again.
        """
        if self._error_kernel:
            return None if self._error_kernel.is_running else 0
        return await self._kernel.wait(_WAIT_SECONDS) if self._is_ending else self._kernel.poll()

    async def wait(self) -> int | None:
        while (code := await self._kernel.wait(_WAIT_SECONDS)) is None:
            pass
        self._launched = False
        return code

    async def send_signal(self, signum: int) -> None:
        await self._kernel.signal(signum)

    async def shutdown_requested(self, restart: bool = False) -> None:
        self._is_ending = True

    async def kill(self, restart: bool = False) -> None:
        self._is_ending = True
        self._close_error_kernel()
        await self._kernel.signal(signal.SIGKILL)

    async def terminate(self, restart: bool = False) -> None:
        await self._kernel.signal(signal.SIGTERM)

    async def cleanup(self, restart: bool = False) -> None:
        """Destroy the sandbox, unless this is a restart.

        Only this method's `restart` argument is reliable. nbclient calls it twice.
        """
        self._close_error_kernel()
        if not restart:
            await self._kernel.close()

    async def move_to(self, folder: str) -> None:
        """Make the next restart use the folder that the notebook was moved to."""
        self.folder = folder
        await self._kernel.move_to(folder)

    def resolve_path(self, path: str) -> str | None:
        """Return the host path for a path that the kernel printed, or None if it is not in the workspace."""
        if self._kernel.status is None:
            return None
        workspace = self._kernel.status.workspace
        full = os.path.normpath(os.path.join(workspace, path))
        if within(full, WORKSPACE) and not within(full, workspace):
            full = workspace + full.removeprefix(WORKSPACE)
        return full if within(os.path.realpath(full), workspace) and Path(full).exists() else None

    def _close_error_kernel(self) -> None:
        if self._error_kernel:
            self._error_kernel.close()
        self._error_kernel = None

    def _warn(self, text: str) -> None:
        """Log a warning, and show it under the next kernel's first cell, since users do not read the log."""
        self.log.warning("%s", text)
        self._pending_notices.append(printable(text.replace("\n", " "), 500))

    def _server(self) -> Any:
        """Return the Jupyter server that owns this kernel, or None outside a server."""
        server = getattr(self._manager.parent, "parent", None)
        return server if hasattr(server, "contents_manager") else None

    def _notices(self) -> list[str]:
        """Return the notices for the next kernel, with a warning if the server's files are not guarded."""
        if not (server := self._server()) or getattr(server, GUARDED, False):
            return self._pending_notices
        return [
            *self._pending_notices,
            "The server extension is off, so Jupyter follows symlinks that this code leaves in its folder, and trusts "
            "the notebook's kernel name. Run `jupyter server extension enable jupyter_ext` and restart Jupyter.",
        ]

    def _sockets(self) -> ConnectionInfo:
        manager = self._manager
        sockets = msgspec.structs.replace(
            self._socket_names, key=manager.session.key.decode(), signature_scheme=manager.session.signature_scheme
        )
        # Only Jupyter's own provisioner makes these keys; without this, "required" would be silently ignored.
        if manager.transport_encryption in ("auto", "required"):
            if manager.curve_publickey is None:
                manager.curve_publickey, manager.curve_secretkey = zmq.curve_keypair()
            sockets.curve_publickey = manager.curve_publickey.decode()
            sockets.curve_secretkey = manager.curve_secretkey.decode()
        return sockets
