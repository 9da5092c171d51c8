"""The code that runs inside a sandboxed kernel's own process."""
