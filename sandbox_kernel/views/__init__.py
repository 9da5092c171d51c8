"""Text and tables for people to read, made from each operation's reply.

The CLI, the magics and MCP share these views. The package is delivered to the guest, so it must run on Python 3.9.
"""

from . import children, commands, files, images, lifecycle, network, ports, snapshots, telemetry

VIEWS = {
    name: view
    for module in (children, commands, files, images, lifecycle, network, ports, snapshots, telemetry)
    for name, view in module.VIEWS.items()
}
"""The view for each operation, by the operation's name."""
