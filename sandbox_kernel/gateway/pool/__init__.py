"""Starting things before they are needed: warm boxes for new sandboxes, and warm kernels for restarts."""
