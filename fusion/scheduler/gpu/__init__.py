"""The schedulers of memory-bound GPU kernels, one in each file."""
