"""Computes and stores a kernel's results from its accumulators, in the layout in which the tensor cores leave them."""
