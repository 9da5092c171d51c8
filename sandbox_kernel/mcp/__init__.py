"""The face for AI agents."""
