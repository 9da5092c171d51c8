"""Views of the replies about images."""

from __future__ import annotations

from ..text import format_size, printable
from .formatting import Reply, Table, View, format_time, join_blocks


def built(reply: Reply) -> str:
    image = reply["image"]
    summary = printable(f"Built {image['name']} ({format_size(image['size'])}).")
    return join_blocks(reply["output"].rstrip(), summary)


def images(reply: Reply) -> str | Table:
    def row(image: Reply) -> tuple[str, ...]:
        created = format_time(image["created"])
        size = format_size(image["size"])
        return image["name"], image["kind"], created, size, image["base"], ", ".join(image["used_by"])

    heading = "NAME", "KIND", "MADE", "SIZE", "FROM", "USED BY"
    return Table(heading, map(row, reply["images"])) if reply["images"] else "No images."


def promoted(image: Reply) -> str:
    name = image["name"]
    return printable(f"Made {name} ({format_size(image['size'])}). Start it with `docker run -P {name}`.")


VIEWS: dict[str, View] = {
    "image-build": built,
    "image-list": images,
    "image-delete": lambda image: printable(f"Deleted {image['name']}."),
    "promote": promoted,
}
