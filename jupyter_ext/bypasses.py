"""Recording how this server is set up, for `doctor`, and logging the ways around a policy that it leaves open."""

import asyncio
import contextlib
import logging
import os
import shutil
from importlib.util import find_spec
from typing import Any

from sandbox_kernel import client, doctor

from .root_dir import root_of

_EXPORTERS = {
    "PDFExporter": "xelatex",
    "WebPDFExporter": "playwright",
    "QtPDFExporter": "PyQt5",
    "QtPNGExporter": "PyQt5",
}
"""Each with the program or the module that it cannot work without."""


class BypassReporter:
    def __init__(self, server: Any, is_sandbox_only: bool, log: logging.Logger | logging.LoggerAdapter[Any]) -> None:
        self._server, self._is_sandbox_only, self._log = server, is_sandbox_only, log

    def start(self) -> None:
        """Once every extension has loaded."""
        facts = doctor.of_this_process(client.base_caller())
        facts.base_url, facts.server = self._server.base_url, _describe(self._server, self._is_sandbox_only)
        try:
            doctor.record(facts)
        except (OSError, RuntimeError) as error:
            self._log.warning("`jupyter sandbox doctor` will not be able to judge this server: %s", error)
        self._task = asyncio.create_task(asyncio.to_thread(self._report, facts))

    def stop(self) -> None:
        doctor.forget()

    def _report(self, facts: doctor.ProcessFacts) -> None:
        if not doctor.has_policy(facts):
            return
        found = doctor.bypasses_of(facts)
        for bypass in found:
            self._log.warning("Way around the sandbox policy (%s): %s %s", bypass.name, bypass.message, bypass.hint)
        self._log.info("Ways around the sandbox policy on %s: %d", facts.base_url, len(found))


def _describe(server: Any, is_sandbox_only: bool) -> doctor.ServerFacts:
    settings, contents = server.web_app.settings, server.contents_manager
    packages = server.extension_manager.extensions
    return doctor.ServerFacts(
        has_terminals=bool(settings.get("terminals_available")),
        is_sandbox_only=is_sandbox_only,
        extensions=sorted(name for name, package in packages.items() if package.enabled),
        installs_extensions=bool(settings.get("page_config_data", {}).get("extensionManager", {}).get("can_install")),
        host_exporters=[name for name, needs in _EXPORTERS.items() if _is_on(server.config, name) and _exists(needs)],
        root=root_of(server, contents),
        allows_hidden=bool(contents.allow_hidden),
        config_folders=list(dict.fromkeys(map(os.path.abspath, server.config_file_paths))),
    )


def _is_on(config: Any, exporter: str) -> bool:
    """By the configuration alone, since nbconvert takes long to import."""
    said = (config[name]["enabled"] for name in (exporter, "Exporter") if name in config and "enabled" in config[name])
    return str(next(said, True)).lower() not in ("false", "0")


def _exists(name: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(shutil.which(name) or find_spec(name))
    return True  # it has been imported, and has no spec
