"""What runs in a sandbox: its notebook's kernel, commands, jobs, and the kernels for `run-code`."""
