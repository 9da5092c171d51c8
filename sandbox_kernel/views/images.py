"""Replies about images."""

from __future__ import annotations

from typing import Any

from ..text import format_size, printable
from .formatting import Table, View, format_time, join_lines


def built(reply: dict[str, Any]) -> str:
    image = reply["image"]
    done = printable(f"Built {image['name']} ({format_size(image['size'])}).")
    return join_lines(reply["output"].rstrip(), done)


def images(found: dict[str, Any]) -> str | Table:
    rows = [
        (
            *(each["name"], each["kind"], format_time(each["created"])),
            *(format_size(each["size"]), each["base"], ", ".join(each["used_by"])),
        )
        for each in found["images"]
    ]
    return Table(("NAME", "KIND", "MADE", "SIZE", "FROM", "USED BY"), rows) if rows else "No images."


def promoted(image: dict[str, Any]) -> str:
    name = image["name"]
    return printable(f"Made {name} ({format_size(image['size'])}). Start it with `docker run -P {name}`.")


VIEWS: dict[str, View] = {
    "image-build": built,
    "image-list": images,
    "image-delete": lambda image: printable(f"Deleted {image['name']}."),
    "promote": promoted,
}
