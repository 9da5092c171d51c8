"""The operations for files."""
