"""Replies of the operations for setting a sandbox up: packages and Git."""

from __future__ import annotations

from .shapes import View

VIEWS: dict[str, View] = {}
