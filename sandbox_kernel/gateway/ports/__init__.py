"""Reaching a sandbox's ports from outside: previews for browsers, and forwarded TCP ports for other clients.

All rules for previews are enforced here. Jupyter and the other front ends only carry the bytes.
"""
