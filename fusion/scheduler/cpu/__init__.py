"""Schedulers for CPUs. A block is a piece of work for one thread, and a `vectorize` loop runs on SIMD lanes."""
