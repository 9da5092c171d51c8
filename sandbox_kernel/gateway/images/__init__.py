"""Images that are built from a Containerfile, derived by installing system packages, or promoted from a sandbox."""
