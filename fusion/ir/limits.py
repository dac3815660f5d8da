"""The limits on a program's size. A larger program would take minutes to plan, so it is refused at once."""

from __future__ import annotations

from fusion.ir.graph import Graph

MAX_RANK = 32
MAX_VALUES = 200_000
MAX_INPUTS = 10_000


def expect_at_most(count: int, limit: int, subject: str, things: str) -> None:
    if count > limit:
        raise RuntimeError(f"{subject} has {count:,} {things}, but fusion's limit is {limit:,}")


def check_limits(graph: Graph) -> None:
    expect_at_most(len(graph.inputs), MAX_INPUTS, "the program", "inputs")
    expect_at_most(len(graph.nodes), MAX_VALUES, "the program", "tensors")
    expect_at_most(max((x.rank for x in graph.nodes), default=0), MAX_RANK, "a tensor", "dims")
