"""The stream between the gateway and the agent, and what travels on it.

`mux`, `records` and `names` are delivered to the guest, so they need only Python 3.9. The rest runs on the host.
"""
