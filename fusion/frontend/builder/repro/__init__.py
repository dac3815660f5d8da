"""Writes a recorded program back out as Python, for `repr` and for repro scripts."""
