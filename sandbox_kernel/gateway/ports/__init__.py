"""Showing a guest's web server to a browser. Jupyter only carries the bytes: all rules are here."""
