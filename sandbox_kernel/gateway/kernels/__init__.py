"""The notebook's kernel, and the kernels that `run-code` uses."""
