"""The operations for seeing into sandboxes."""
