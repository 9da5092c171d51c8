"""One sandbox's network: its rules as they stand, its secrets, its requests, and the record of it all."""
