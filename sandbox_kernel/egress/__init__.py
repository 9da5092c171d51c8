"""The way out of a sandbox: deciding on each connection, carrying it, and putting secrets into it."""
