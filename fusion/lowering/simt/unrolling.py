"""Decides how far a GPU's loops are unrolled. NVRTC's time grows much faster than the length of the unrolled code."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from fusion.ir.scalar import walk
from fusion.lowering.simt.kernel import Block, For, If, Kernel, Statement, indexes_registers, scalars
from fusion.scheduler.schedule.nest import ParallelType

_SHORT_LOOP = 32
_MOST_COPIES = 256
"""The most copies of a statement that unrolling serial loops may make, as a thread has no more registers."""
_COPY_LIMITS = (512, 128, 32, 8, 1)
"""The limits on a statement's copies that a manual schedule is tried with. Registers hold no more than the first."""
_MOST_OPERATIONS = 8192
"""The most scalar operations that a manual schedule is unrolled to."""
_PARTIAL_COPIES = 8
"""The most copies of a statement in a loop that is too long to unroll completely."""


def limit_unrolling(kernel: Kernel) -> Kernel:
    """Unrolls a manual schedule's loops only in part where the kernel would be too long. Schedulers bound their own."""
    if not kernel.schedule.is_manual:
        return kernel
    for limit in _COPY_LIMITS:
        limited = kernel.rewritten(functools.partial(_within, limit))
        if _operations(limited.body) <= _MOST_OPERATIONS:
            break
    return limited


def _within(limit: int, loop: Statement) -> Iterator[Statement]:
    if isinstance(loop, For) and unroll_factor(loop) * (copies := _copies(loop.body)) > limit:
        factor = max(min(limit, _PARTIAL_COPIES) // copies, 1)
        loop = replace(loop, kind=ParallelType.serial, unroll=factor, stays_rolled=True)
    yield loop


def is_unrolled(loop: For) -> bool:
    """True if the loop is unrolled completely. So is a short serial loop that indexes registers."""
    return _is_unrolled(loop, _copies(loop.body))


def unroll_factor(loop: For) -> int:
    """The number of copies that unrolling makes of the loop's body."""
    return _unroll_factor(loop, _copies(loop.body))


def _is_unrolled(loop: For, copies: int) -> bool:
    """The loop's body makes up to `copies` copies of a statement."""
    if loop.kind is not ParallelType.serial:
        return True
    extent = loop.index.args[0]
    is_short = extent.is_constant and extent.value <= min(_SHORT_LOOP, _MOST_COPIES // copies)
    return is_short and not loop.stays_rolled and indexes_registers(loop)


def _unroll_factor(loop: For, copies: int) -> int:
    extent = loop.index.args[0]
    return int(extent.value) if extent.is_constant and _is_unrolled(loop, copies) else loop.unroll


def _copies(body: Block) -> int:
    """The most copies that unrolling makes of any statement in the block."""
    most = 1
    for each in body:
        if isinstance(each, If):
            most = max(most, _copies((*each.body, *each.otherwise)))
        elif isinstance(each, For):
            inner = _copies(each.body)
            most = max(most, inner * _unroll_factor(each, inner))
    return most


def _operations(body: Block) -> int:
    """The number of scalar operations in the block, once its loops are unrolled."""
    total = 0
    for each in body:
        if isinstance(each, For):
            total += unroll_factor(each) * _operations(each.body)
        elif isinstance(each, If):
            total += sum(bool(x.args) for x in walk([each.test])) + _operations((*each.body, *each.otherwise))
        else:
            total += sum(bool(x.args) for x in walk(scalars((each,))))
    return total
