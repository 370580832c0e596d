"""Benchmarks beside the fastest peers, on whatever device is there: `python -m benchmarks`."""
