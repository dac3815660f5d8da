"""Cuts an imported graph into regions, which are the pieces of fused work between ATen calls."""
