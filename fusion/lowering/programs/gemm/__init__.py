"""The GEMM kernel. `kernel.py` is the whole of it in outline, and each other file is a part that it calls.

`multistage` has the kernel for GPUs without TMA.
"""
