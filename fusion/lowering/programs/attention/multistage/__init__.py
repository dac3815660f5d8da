"""Attention's programs for GPUs without TMA, in which all warps both load and multiply."""
