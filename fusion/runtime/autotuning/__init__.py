"""Measured tuning: times a scheduler's best candidates on scratch memory, and remembers which one won."""
