"""The schedulers of memory-bound GPU kernels, one in each file.

`prefetching`, `rows` and `shared_transpose` are their helpers.
"""
