"""Text and tables for people to read, made from each operation's reply.

The CLI, the magics and MCP share these views. The package is delivered to the guest, so it must run on Python 3.9.
"""

from . import commands, files, images, lifecycle, network, snapshots, telemetry

VIEWS = {
    name: view
    for module in (commands, files, images, lifecycle, network, snapshots, telemetry)
    for name, view in module.VIEWS.items()
}
"""The view for each operation, by the operation's name."""
