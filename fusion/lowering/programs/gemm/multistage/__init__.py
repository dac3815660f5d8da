"""The GEMM kernel for GPUs without TMA. It has its own loads and mainloops, and shares all else with Hopper's."""
