"""Replies for people to read, by their operations' names. This package is delivered to the guest with the agent."""

from . import commands, exposure, family, files, images, insight, network, ports, review, sandboxes, setup, state

VIEWS = {
    name: view
    for area in (sandboxes, review, network, commands, exposure, files, setup, insight, state, images, family, ports)
    for name, view in area.VIEWS.items()
}
