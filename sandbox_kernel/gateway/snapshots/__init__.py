"""Snapshots, checkpoints, clones and volumes."""
