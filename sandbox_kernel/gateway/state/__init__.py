"""What a sandbox has saved, and what it starts from."""
