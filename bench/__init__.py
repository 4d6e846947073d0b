"""Benchmarks. Run each as `python -m bench.NAME` from the checkout, with nothing else running."""
