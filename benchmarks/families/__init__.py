"""The benchmarked programs, each written once in PyTorch and once for the builder."""
