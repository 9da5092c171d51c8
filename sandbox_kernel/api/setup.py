"""The operations for setting a sandbox up: packages and Git."""
