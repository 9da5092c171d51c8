"""Watching a running box for what no engine prevents: a full disk, and files that the host will run."""
