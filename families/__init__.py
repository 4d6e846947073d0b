"""Model architectures, as plugins on shared blocks."""
