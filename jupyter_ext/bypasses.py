"""Recording this server's configuration for `doctor`, and logging the ways around a policy that it leaves open."""

import asyncio
import contextlib
import logging
import os
import shutil
from importlib.util import find_spec
from typing import Any

from sandbox_kernel import client, doctor
from sandbox_kernel.aio import TaskSet

from .root_dir import root_of

_EXPORTERS = {
    "PDFExporter": "xelatex",
    "WebPDFExporter": "playwright",
    "QtPDFExporter": "PyQt5",
    "QtPNGExporter": "PyQt5",
}
"""The exporters that run a notebook's content, each with the program or module that it needs."""


class BypassReporter:
    """Records the server's facts while it runs, and logs its bypasses once."""

    def __init__(self, server: Any, is_sandbox_only: bool, log: logging.Logger | logging.LoggerAdapter[Any]) -> None:
        self._server = server
        self._is_sandbox_only = is_sandbox_only
        self._log = log

    def start(self, tasks: TaskSet) -> None:
        """Record the facts, and log the bypasses from a thread. Call this once every extension has loaded."""
        facts = doctor.of_this_process(client.base_caller())
        facts.base_url = self._server.base_url
        facts.server = _describe(self._server, self._is_sandbox_only)
        try:
            doctor.record(facts)
        except (OSError, RuntimeError) as error:
            self._log.warning("`jupyter sandbox doctor` will not be able to judge this server: %s", error)
        tasks.spawn(asyncio.to_thread(self._report, facts))

    def stop(self) -> None:
        doctor.forget()

    def _report(self, facts: doctor.ProcessFacts) -> None:
        if not doctor.has_policy(facts):
            return
        bypasses = doctor.bypasses_of(facts)
        for bypass in bypasses:
            self._log.warning("Way around the sandbox policy (%s): %s %s", bypass.name, bypass.message, bypass.hint)
        self._log.info("Ways around the sandbox policy on %s: %d", facts.base_url, len(bypasses))


def _describe(server: Any, is_sandbox_only: bool) -> doctor.ServerFacts:
    settings = server.web_app.settings
    contents = server.contents_manager
    packages = server.extension_manager.extensions
    return doctor.ServerFacts(
        has_terminals=bool(settings.get("terminals_available")),
        is_sandbox_only=is_sandbox_only,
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
