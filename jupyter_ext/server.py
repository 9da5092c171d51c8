"""The server extension: the routes, and the guards on what the server itself does with a guest's files.

It also records the server's configuration for `doctor`, and logs the ways around a policy that it leaves open.
"""

import asyncio
import contextlib
import os
import shutil
from importlib.util import find_spec
from typing import Any

import traitlets
from jupyter_server.extension.application import ExtensionApp

from sandbox_kernel import client, doctor, provisioner
from sandbox_kernel.aio import TaskSet
from sandbox_kernel.api.paths import RuntimePaths
from sandbox_kernel.hostfs.settings_files import is_sandbox_only
from sandbox_kernel.store.write_history import GuardStore, GuardWriteHistory

from . import kernel_guard, link_guard, panel, previews, rest, telemetry
from .moves import follow_moves
from .prewarm import Prewarmer
from .restart_lock import serialize_restarts
from .root_dir import root_of

_EXPORTERS = {
    "PDFExporter": "xelatex",
    "WebPDFExporter": "playwright",
    "QtPDFExporter": "PyQt5",
    "QtPNGExporter": "PyQt5",
}
"""The exporters that run a notebook's content, each with the program or module that it needs."""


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
        serialize_restarts(server.kernel_manager)
        follow_moves(server)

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

    async def _start_jupyter_server_extension(self, serverapp: Any) -> None:
        self._metrics.start()
        self._report_bypasses(serverapp)
        self._tasks.spawn(self._events.run())
        self._tasks.spawn(self._prewarmer.run())
        if not self._sandbox_only:
            self._tasks.spawn(kernel_guard.follow_sandbox_only(serverapp, self.log))

    async def stop_extension(self) -> None:
        self._metrics.stop()
        doctor.forget()
        self._choices.flush()
        _forget_failed_starts(self.serverapp)
        await self._tasks.close()

    def initialize_handlers(self) -> None:
        self.handlers.append(rest.rule(self._write_history))
        self.handlers.append((r"/sandbox/open/([^/]*)/?", previews.PreviewFrameHandler))
        previews.install_passthrough(self.serverapp)
        self.handlers.extend(panel.rules(self._choices))

    def _report_bypasses(self, server: Any) -> None:
        """Record the server's facts, and log its bypasses from a thread. Call this once every extension has loaded."""
        facts = doctor.of_this_process(client.base_caller())
        facts.base_url = server.base_url
        facts.server = _describe(server, self._sandbox_only)
        try:
            doctor.record(facts)
        except (OSError, RuntimeError) as error:
            self.log.warning("`jupyter sandbox doctor` will not be able to judge this server: %s", error)
        self._tasks.spawn(asyncio.to_thread(self._log_bypasses, facts))

    def _log_bypasses(self, facts: doctor.ProcessFacts) -> None:
        if not doctor.has_policy(facts):
            return
        bypasses = doctor.bypasses_of(facts)
        for bypass in bypasses:
            self.log.warning("Way around the sandbox policy (%s): %s %s", bypass.name, bypass.message, bypass.hint)
        self.log.info("Ways around the sandbox policy on %s: %d", facts.base_url, len(bypasses))


def _forget_failed_starts(server: Any) -> None:
    """Drop refused kernels that Jupyter still lists as pending. It would fail to stop them, and never exit."""
    manager = server.kernel_manager
    pending = getattr(manager, "_pending_kernels", {})
    for id in [id for id, start in pending.items() if start.done() and id not in manager]:
        del pending[id]


def _describe(server: Any, sandbox_only: bool) -> doctor.ServerFacts:
    settings = server.web_app.settings
    contents = server.contents_manager
    packages = server.extension_manager.extensions
    return doctor.ServerFacts(
        has_terminals=bool(settings.get("terminals_available")),
        is_sandbox_only=sandbox_only,
        extensions=sorted(name for name, package in packages.items() if package.enabled),
        installs_extensions=bool(settings.get("page_config_data", {}).get("extensionManager", {}).get("can_install")),
        host_exporters=[
            name for name, needs in _EXPORTERS.items() if _is_enabled(server.config, name) and _is_installed(needs)
        ],
        root=root_of(server, contents),
        allows_hidden=bool(contents.allow_hidden),
        config_folders=list(dict.fromkeys(map(os.path.abspath, server.config_file_paths))),
    )


def _is_enabled(config: Any, exporter: str) -> bool:
    """Return True unless the configuration turns the exporter off. nbconvert is not asked: it is slow to import."""
    for section in (exporter, "Exporter"):
        if section in config and "enabled" in config[section]:
            return str(config[section]["enabled"]).lower() not in ("false", "0")
    return True


def _is_installed(name: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(shutil.which(name) or find_spec(name))
    return True  # find_spec raises ValueError for a module that was imported without a spec
