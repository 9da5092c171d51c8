"""Snapshots and volumes on the host's disk. Every call blocks. docs/reference/formats.md describes the files."""
