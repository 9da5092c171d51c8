"""Child sandboxes, and links between sandboxes."""
