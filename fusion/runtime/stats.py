"""Counts the kernels that this process has compiled, and its cache hits."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass
class Stats:
    compiled: int = 0
    """Kernels that a compiler built."""
    disk_hits: int = 0
    """Kernels that came from the disk cache."""
    memory_hits: int = 0
    """Calls that found their plan ready, and kernels that a new plan found in memory."""


COUNTS = Stats()


def stats() -> Stats:
    """The counts so far. The result does not change afterwards."""
    return replace(COUNTS)
