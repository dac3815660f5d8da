"""Refits the constants of the GEMM cost model: `measure` times candidates on a GPU, and `fit` needs only its JSON."""
