"""The contract between the gateway and its clients.

Each feature has one module here, named like its folder in the gateway, with its operations and their messages.
`operation.py` explains how to add an operation, `operations.py` gathers them all, `messages.py` has the types that
features share, and `paths.py` says where clients find a gateway. `shared_gateway.py` is a separate protocol, between a
user's gateway and a Hub's.
"""
