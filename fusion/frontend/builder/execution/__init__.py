"""Runs a recorded program: executors, their caches and options, and the profiler."""
