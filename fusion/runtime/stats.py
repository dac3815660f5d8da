"""Counts the graphs, plans and kernels that this process has made, and its cache hits."""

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
    planned: int = 0
    """Plans that were made, and did not come from a cache."""
    traced: int = 0
    """Graphs of `torch.compile` that AOTAutograd traced, and that did not come from a cache."""
    tuned: int = 0
    """Races that measured tuning ran, whose verdicts did not come from a cache."""


COUNTS = Stats()


def stats() -> Stats:
    """The counts so far. The result does not change afterwards."""
    return replace(COUNTS)
