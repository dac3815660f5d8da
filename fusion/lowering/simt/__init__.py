"""The kernel IR, in which each statement is what one thread does, and the general passes over it."""
