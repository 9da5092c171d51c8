"""What the gateway and its clients agree on: the operations, their messages, and where to meet."""
