"""Stores compiled graphs: on disk for a warm start, and in a file that `aot_compile` saves."""
