"""Attention under `torch.compile`."""
