"""The way out of a sandbox. A box has no network: all that leaves it passes through here."""
