"""Settings, rules and decisions. Nothing here does I/O."""
