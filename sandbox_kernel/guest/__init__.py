"""The code that runs inside a box, on the guest's Python (3.9 or newer) and its standard library alone.

The gateway trusts none of it. `agent/` is process 1, `files/` holds the agent's file services, and `kernel/` runs in
a kernel's process. `conda` and `requirements` are programs of their own.

`collector`, `namespace` and the modules of `pickling/` that define a `load_` function are named in stored files.
Do not move or rename them.
"""
