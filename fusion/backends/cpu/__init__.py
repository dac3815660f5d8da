"""The `cpu` back end: C++ with SIMD loops, built by the host's compiler and run on torch's OpenMP threads."""

from fusion.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
