"""The server extension: the routes, and the guards on what the server itself does with a guest's files."""

from typing import Any

import traitlets
from jupyter_server.extension.application import ExtensionApp

from sandbox_kernel import client, provisioner
from sandbox_kernel.aio import TaskSet
from sandbox_kernel.api.paths import RuntimePaths
from sandbox_kernel.hostfs.settings_files import is_sandbox_only
from sandbox_kernel.store.write_history import GuardStore, GuardWriteHistory

from . import bypasses, kernel_guard, link_guard, panel, previews, rest, telemetry
from .moves import MoveTracker
from .prewarm import Prewarmer
from .restart_lock import RestartSerializer
from .root_dir import root_of


class SandboxExtension(ExtensionApp):
    name = "jupyter_ext"

    def _link_jupyter_server_extension(self, serverapp: Any) -> None:
        """Apply `sandbox_only`. This runs before any extension loads, including the terminals'."""
        super()._link_jupyter_server_extension(serverapp)
        self._sandbox_only = is_sandbox_only(client.base_caller())
        if self._sandbox_only:
            serverapp.config.ServerApp.terminals_enabled = False
            serverapp.terminals_enabled = False
            # By default the server would only log this extension's failure, and run with no guard.
            serverapp.config.ServerApp.reraise_server_extension_failures = True
            serverapp.reraise_server_extension_failures = True

    def initialize_settings(self) -> None:
        server: Any = self.serverapp
        store = GuardStore(RuntimePaths.locate())
        if self._sandbox_only:
            kernel_guard.refuse_other_kernels(server)
        self._write_history = GuardWriteHistory(store)
        symlink_guard = link_guard.ServerGuard(self._write_history)
        self._choices = kernel_guard.KernelChoices(server, store, self._write_history)
        symlink_guard.install()
        RestartSerializer(server.kernel_manager).install()
        MoveTracker(server).install()

        def guard_contents(*_: object) -> None:
            root = root_of(server, server.contents_manager)
            symlink_guard.add(server.contents_manager, root)
            self._choices.add(server.contents_manager, root)

        guard_contents()
        # jupytext replaces the contents manager after we have loaded. Make it a trait, so that we can observe that.
        current = vars(server).pop("contents_manager")
        server.add_traits(contents_manager=traitlets.Any())
        server.contents_manager = current
        server.observe(guard_contents, "contents_manager")
        link_guard.keep_language_servers_out_of_workspaces(self._write_history)
        # By default an export runs the templates that it finds in the folder that Jupyter started in.
        server.config.TemplateExporter.setdefault("extra_template_basedirs", [])
        setattr(server, provisioner.GUARDED, True)
        self._tasks = TaskSet(lambda error: self.log.error("A background task failed", exc_info=error))
        self._events = telemetry.EventForwarder(server.event_logger, self.log)
        self._metrics = telemetry.MetricsExporter(self.log)
        self._prewarmer = Prewarmer(server, self._write_history, self.log)
        self._bypasses = bypasses.BypassReporter(server, self._sandbox_only, self.log)

    async def _start_jupyter_server_extension(self, serverapp: Any) -> None:
        self._metrics.start()
        self._bypasses.start(self._tasks)
        self._tasks.spawn(self._events.run())
        self._tasks.spawn(self._prewarmer.run())
        if not self._sandbox_only:
            self._tasks.spawn(kernel_guard.follow_sandbox_only(serverapp, self.log))

    async def stop_extension(self) -> None:
        self._metrics.stop()
        self._bypasses.stop()
        self._choices.flush()
        _forget_failed_starts(self.serverapp)
        await self._tasks.close()

    def initialize_handlers(self) -> None:
        self.handlers.append(rest.rule(self._write_history))
        self.handlers.append(previews.frame_rule())
        previews.install_passthrough(self.serverapp)
        self.handlers.extend(panel.rules(self._choices))


def _forget_failed_starts(server: Any) -> None:
    """Drop refused kernels that Jupyter still lists as pending. It would fail to stop them, and never exit."""
    manager = server.kernel_manager
    pending = getattr(manager, "_pending_kernels", {})
    for id in [id for id, start in pending.items() if start.done() and id not in manager]:
        del pending[id]
