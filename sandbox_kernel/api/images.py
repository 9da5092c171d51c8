"""Building images, and making one of a sandbox."""
