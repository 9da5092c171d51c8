"""The stream between the gateway and the guest agent, and what travels on it.

`mux`, `records` and `filenames` are delivered to the guest, so they use only the standard library of Python 3.9.
`aio` and `http` run on the host.
"""
