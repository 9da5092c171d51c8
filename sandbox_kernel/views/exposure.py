"""Replies about exposed ports."""

from __future__ import annotations

from typing import Any

from .shapes import View


def exposed(found: dict[str, Any]) -> str:
    counts = f" Connections: {found['open']} open, {found['total']} in all." if found["total"] else ""
    return f"127.0.0.1:{found['host_port']} leads to port {found['port']} of the sandbox.{counts}"


def unexposed(ended: dict[str, Any]) -> str:
    cut = f" Connections cut: {ended['closed']}." if ended["closed"] else ""
    return f"Port {ended['port']} is no longer exposed.{cut}"


VIEWS: dict[str, View] = {"expose": exposed, "unexpose": unexposed}
