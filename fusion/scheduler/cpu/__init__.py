"""The schedulers for CPUs. They take the same formulas, and build the same kind of schedule, as those for GPUs.

A block is a piece of work for one thread, and a `vectorize` loop runs on SIMD lanes.
"""
