"""The schedulers of memory-bound GPU kernels, one in each file. `rows` and `shared_transpose` are their helpers."""
