"""Watch a running box for what no engine prevents: a full disk, and new files that the host will run."""
