"""Runs a compiled graph: its ATen calls and its regions, in order."""
