"""Decides which loops NVRTC is told to unroll."""

from __future__ import annotations

from fusion.lowering.simt.kernel import Block, For, If, indexes_registers
from fusion.scheduler.schedule.nest import ParallelType

_SHORT_LOOP = 32
_MOST_COPIES = 256
"""The most copies that unrolling may make of a statement. A thread has no more registers, and NVRTC slows down."""


def is_unrolled(loop: For) -> bool:
    """True if the loop is unrolled completely, as is also a short serial loop that indexes registers."""
    return _is_unrolled(loop, _copies(loop.body))


def _is_unrolled(loop: For, copies: int) -> bool:
    """The loop's body makes up to `copies` copies of a statement."""
    if loop.kind is not ParallelType.serial:
        return True
    extent = loop.index.args[0]
    is_short = extent.is_constant and extent.value <= min(_SHORT_LOOP, _MOST_COPIES // copies)
    return is_short and indexes_registers(loop)


def _copies(body: Block) -> int:
    """The most copies that unrolling makes of any statement in the block."""
    most = 1
    for each in body:
        if isinstance(each, If):
            most = max(most, _copies((*each.body, *each.otherwise)))
        elif isinstance(each, For):
            inner, extent = _copies(each.body), each.index.args[0]
            most = max(most, inner * extent.value if extent.is_constant and _is_unrolled(each, inner) else inner)
    return most
