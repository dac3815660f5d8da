"""Passes over a whole graph: each checks it, or returns a rewritten one."""
