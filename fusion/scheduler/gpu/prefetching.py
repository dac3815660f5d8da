"""Says which inputs a block can prefetch into L2 for a later block."""

from __future__ import annotations

from collections.abc import Sequence

from fusion.ir.index import stride_of
from fusion.ir.scalar import ONE, find
from fusion.scheduler.access import Access, major_accesses
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.computes import Prefetch
from fusion.scheduler.schedule.intrinsics import can_trap
from fusion.scheduler.schedule.nest import Axis

PREFETCH_BYTES = 5 << 20
"""How far prefetches run ahead of the loads: a memory latency or two at full bandwidth, and a small part of L2."""


def prefetchable(formulas: Formulas, axis: Axis) -> list[Access]:
    """The loads that are contiguous along `axis`.

    A prefetch is speculative: its element may not exist, so its address must neither load nor check an index.
    """
    loads = (x for x in major_accesses(formulas) if not x.writes and stride_of(x.offset, axis.index) is ONE)
    return [x for x in loads if not (find("load", [x.offset]) or can_trap([x.offset]))]


def distinct(prefetches: Sequence[Prefetch]) -> tuple[Prefetch, ...]:
    """Drops each prefetch that brings mostly what an earlier one does, as for the shifted reads of a row in RoPE."""

    def overlap(a: Prefetch, b: Prefetch) -> bool:
        return a.buffer == b.buffer and (gap := a.offset - b.offset).is_constant and 4 * abs(gap.value) < a.count

    return tuple(x for n, x in enumerate(prefetches) if not any(overlap(x, earlier) for earlier in prefetches[:n]))
