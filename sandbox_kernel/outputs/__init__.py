"""Making a guest's messages safe for a browser that holds Jupyter's token.

Everything here works by allowlist: what is not understood is held back, with a notice.
"""
