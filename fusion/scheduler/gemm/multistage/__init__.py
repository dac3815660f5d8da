"""Candidates and estimates for the GEMMs of GPUs without TMA, in which all warps both load and multiply."""
