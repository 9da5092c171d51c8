"""A guest's outputs: making them safe for a browser that holds Jupyter's token, and limiting their volume.

`messages` is the filter's entry point. It passes MIME bundles to `bundles`, and filters widgets itself. HTML is
cleaned by `sanitizer`, in the process that `renderer` runs. Each works by allowlist: what it does not understand is
held back, with a notice. `budget`, `redraws` and `outbox` decide how much is sent, and `collector` gathers the outputs
for a caller that is not a notebook.
"""
