"""Creating, describing, restarting and ending sandboxes."""
