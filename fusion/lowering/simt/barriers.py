"""Inserts a barrier wherever threads could race on shared memory.

One goes before each read of what was written (RAW), and before each write over what was read (WAR). The second case
arises between the iterations of a loop.
"""

from __future__ import annotations

from dataclasses import replace

from fusion.ir.scalar import find
from fusion.lowering.simt.kernel import BARRIER, Assign, Block, Effect, For, Kernel, Statement, statements
from fusion.scheduler.schedule.buffers import SHARED, Buffer

_Touched = tuple[frozenset[Buffer], frozenset[Buffer]]
"""The shared buffers that have been read, and those that have been written."""
_NOTHING: _Touched = frozenset(), frozenset()


def insert_barriers(kernel: Kernel) -> Kernel:
    return replace(kernel, body=_protect(kernel.body, _NOTHING)[0])


def _touched(statement: Statement) -> _Touched:
    assigns = [each for each in statements((statement,)) if isinstance(each, Assign)]
    read = [x.attr for x in find("load", (value for each in assigns for value in each.values))]
    written = [place.attr for each in assigns for place in each.places]
    for effect in (each for each in statements((statement,)) if isinstance(each, Effect)):
        read += effect.reads
        written += effect.writes
    return frozenset(x for x in read if x.memory is SHARED), frozenset(x for x in written if x.memory is SHARED)


def _conflict(earlier: _Touched, later: _Touched) -> bool:
    return bool(earlier[1] & later[0] or earlier[0] & later[1])


def _protect(block: Block, pending: _Touched) -> tuple[Block, _Touched]:
    """The block with its barriers, and the accesses since its last barrier. `pending` are those before the block.

    A barrier never goes under an `If`, where some threads might miss it.
    """
    result: list[Statement] = []
    for statement in block:
        touched = _touched(statement)
        if isinstance(statement, Effect) and statement.function == "mbarrier_wait":
            pending = pending[0], pending[1] - touched[0]  # Each thread sees what TMA wrote once it has waited.
        if _conflict(pending, touched):
            result.append(BARRIER)
            pending = _NOTHING
        if isinstance(statement, For) and _conflict(touched, touched):
            body, left = _protect(statement.body, _NOTHING)
            if _conflict(left, touched):
                body, left = (*body, BARRIER), _NOTHING
            result.append(replace(statement, body=body))
            touched = left
        else:
            result.append(statement)
        pending = pending[0] | touched[0], pending[1] | touched[1]
    return tuple(result), pending
