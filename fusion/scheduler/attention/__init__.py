"""The scheduler of attention kernels."""
