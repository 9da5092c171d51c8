"""Why the last restart of a kernel could start no sandbox."""

import secrets
import weakref

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

from sandbox_kernel.errors import SandboxError
from sandbox_kernel.provisioner import SandboxProvisioner

AttemptIds = weakref.WeakKeyDictionary[SandboxError, str]
"""An id for each failed attempt, so that a page can show each one once."""


class FailuresHandler(APIHandler):
    auth_resource = "sandbox"
    _track_activity = False

    def initialize(self, attempts: AttemptIds) -> None:
        self._attempts = attempts

    @web.authenticated
    @authorized
    def get(self) -> None:
        """List the failures, by kernel id."""
        failures = {}
        for kernel_id in self.kernel_manager.list_kernel_ids():
            provisioner = self.kernel_manager.get_kernel(kernel_id).provisioner
            if isinstance(provisioner, SandboxProvisioner) and (error := provisioner.failure):
                attempt = self._attempts.setdefault(error, secrets.token_hex(8))
                failures[kernel_id] = {**error.to_json(), "attempt": attempt}
        self.set_header("Cache-Control", "no-store")
        self.finish(failures)
