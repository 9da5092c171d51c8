"""The gateway's core: a sandbox, the task that owns its boxes, and the protocol by which features attach to it.

This package builds on `box` and `relay`, and imports no feature.
"""
