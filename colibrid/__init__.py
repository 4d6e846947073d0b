"""Serve Mixture-of-Experts models larger than RAM. The Python API is `colibrid.api`."""
