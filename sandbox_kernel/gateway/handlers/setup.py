"""The operations for setting a sandbox up: packages and Git."""

from . import git, install

HANDLERS = [*install.HANDLERS, *git.HANDLERS]
