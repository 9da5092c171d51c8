"""Replies about images."""

from __future__ import annotations

from .shapes import View

VIEWS: dict[str, View] = {}
