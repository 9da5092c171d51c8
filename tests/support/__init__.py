"""Real engines, servers and users for the tests and the benchmarks."""
