"""The server extension: the routes, and the guards on what the server itself does with a guest's files."""

import asyncio
from typing import Any

import traitlets
from jupyter_server.extension.application import ExtensionApp

from sandbox_kernel import client, provisioner
from sandbox_kernel.api.paths import RuntimePaths
from sandbox_kernel.hostfs.settings_files import is_sandbox_only
from sandbox_kernel.store.write_history import GuardStore, GuardWriteHistory

from . import bypasses, kernel_guard, link_guard, panel, previews, rest, telemetry
from .kernel_guard import follow_sandbox_only
from .moves import MoveTracker
from .prewarm import Prewarmer
from .restart_lock import RestartSerializer
from .root_dir import root_of


class SandboxExtension(ExtensionApp):
    name = "jupyter_ext"
    _following: asyncio.Task[None] | None = None

    def _link_jupyter_server_extension(self, serverapp: Any) -> None:
        """Called before any extension loads, and so before the terminals' does."""
        super()._link_jupyter_server_extension(serverapp)
        self._sandbox_only = is_sandbox_only(client.base_caller())
        if self._sandbox_only:
            serverapp.config.ServerApp.terminals_enabled = serverapp.terminals_enabled = False
            # The server would only log a failure of ours, and go on with no guard.
            serverapp.config.ServerApp.reraise_server_extension_failures = True
            serverapp.reraise_server_extension_failures = True

    def initialize_settings(self) -> None:
        server: Any = self.serverapp
        store = GuardStore(RuntimePaths.locate())
        if self._sandbox_only:
            kernel_guard.refuse_other_kernels(server)
        self._marks = GuardWriteHistory(store)
        links = link_guard.ServerGuard(self._marks)
        choices = kernel_guard.KernelChoices(server, store, self._marks)
        links.install()
        RestartSerializer(server.kernel_manager).install()
        MoveTracker(server).install()

        self._choices = choices

        def guard_contents(*_: object) -> None:
            root = root_of(server, server.contents_manager)
            links.add(server.contents_manager, root)
            choices.add(server.contents_manager, root)

        guard_contents()
        # jupytext puts in a manager of its own after we have loaded. As a trait, that can be noticed.
        current = vars(server).pop("contents_manager")
        server.add_traits(contents_manager=traitlets.Any())
        server.contents_manager = current
        server.observe(guard_contents, "contents_manager")
        link_guard.keep_language_servers_out_of_workspaces(self._marks)
        # By default an export runs the templates that it finds in the folder that Jupyter started in.
        server.config.TemplateExporter.setdefault("extra_template_basedirs", [])
        setattr(server, provisioner.GUARDED, True)
        self._events = telemetry.EventForwarder(server.event_logger, self.log)
        self._metrics = telemetry.MetricsExporter(self.log)
        self._warmer = Prewarmer(server, self._marks, self.log)
        self._bypasses = bypasses.BypassReporter(server, self._sandbox_only, self.log)

    async def _start_jupyter_server_extension(self, serverapp: Any) -> None:
        self._events.start()
        self._metrics.start()
        self._warmer.start()
        self._bypasses.start()
        if not self._sandbox_only:
            self._following = asyncio.create_task(follow_sandbox_only(serverapp, self.log))

    async def stop_extension(self) -> None:
        self._events.stop()
        self._metrics.stop()
        self._warmer.stop()
        self._bypasses.stop()
        self._choices.flush()
        if self._following:
            self._following.cancel()
        _forget_failed_starts(self.serverapp)

    def initialize_handlers(self) -> None:
        self.handlers.append(rest.rule(self._marks))
        self.handlers.append(previews.frame_rule())
        previews.install_passthrough(self.serverapp)
        self.handlers.extend(panel.rules(self._choices))


def _forget_failed_starts(server: Any) -> None:
    """Jupyter keeps a refused kernel as pending. It then fails to shut that one down, and never exits."""
    manager = server.kernel_manager
    pending = getattr(manager, "_pending_kernels", {})
    for id in [id for id, start in pending.items() if start.done() and id not in manager]:
        del pending[id]
