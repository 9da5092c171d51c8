"""Replies of the operations for files."""

from __future__ import annotations

from .shapes import View

VIEWS: dict[str, View] = {}
