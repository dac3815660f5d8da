"""Benchmarks of fusion beside its peers. Start with `python -m benchmarks.memory_bound --help`."""
