"""A sandbox's outgoing network traffic: checking each connection, carrying it, and adding secrets to it.

A connection enters at `proxy`. `gate` decides whether it is allowed, and `dialer` makes it. Where HTTP is inspected,
`forwarding` sends each request on, with secrets from the `vault`. `presets` reads the package managers' settings.
"""
