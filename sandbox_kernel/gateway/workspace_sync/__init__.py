"""Two-way sync between a workspace and its volume, for an engine that cannot mount the workspace."""
