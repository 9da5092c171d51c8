"""One sandbox's network: its current rules, its secrets, its requests for access, and its connection log."""
