"""Which experts are in memory, and how the others arrive."""
