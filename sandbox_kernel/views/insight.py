"""Replies of the operations for seeing into sandboxes."""

from __future__ import annotations

from .shapes import View

VIEWS: dict[str, View] = {}
