"""The `cpu` back end: C++ with SIMD loops, built by the host's compiler and run on torch's OpenMP threads."""
