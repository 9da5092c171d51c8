"""Adding the sandboxes' figures to Jupyter's own /metrics, which authenticates them."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from prometheus_client import REGISTRY
from prometheus_client.core import Metric

from sandbox_kernel.client.metrics import SandboxCollector
from sandbox_kernel.errors import SandboxError


class Exporter(SandboxCollector):
    def __init__(self, log: logging.Logger | logging.LoggerAdapter[Any]) -> None:
        super().__init__()
        self._log, self._trouble = log, ""

    def start(self) -> None:
        with contextlib.suppress(ValueError):  # another server in this process has them there already
            REGISTRY.register(self)

    def stop(self) -> None:
        with contextlib.suppress(KeyError):
            REGISTRY.unregister(self)

    def collect(self) -> Iterator[Metric]:
        """A record that cannot be read must not cost Jupyter its own figures."""
        try:
            yield from super().collect()
            self._trouble = ""
        except SandboxError as error:
            if error.message != self._trouble:
                self._log.warning("Sandboxes' metrics are left out. %s", error)
            self._trouble = error.message
