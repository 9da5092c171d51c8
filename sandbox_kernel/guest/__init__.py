"""What runs inside the box, on the guest's Python (3.9 or newer) and its standard library alone.

The gateway trusts none of it.
"""
