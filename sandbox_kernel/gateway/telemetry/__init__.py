"""Events, usage, health and quotas."""
