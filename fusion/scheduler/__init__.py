"""Cuts a graph into segments, and gives each segment a schedule."""
