"""Child sandboxes, and peer links between sandboxes."""
