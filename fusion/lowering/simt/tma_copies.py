"""Turns each stage that has loops bound to `ParallelType.tma` into TMA instructions, and the waits that they need.

A load has an mbarrier, at which each of its boxes arrives. All threads wait there just before they first read the
tile, so that other loads start in the meantime. A store is fenced, and is waited for until it has read shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from fusion.ir.arithmetic import all_of, conjuncts
from fusion.ir.dtypes import DataType
from fusion.ir.index import flatten, less
from fusion.ir.scalar import TRUE, ZERO, Scalar, as_index
from fusion.lowering.simt.dependent_launch import GRIDDEPCONTROL_WAIT
from fusion.lowering.simt.indexing import loop_index
from fusion.lowering.simt.kernel import BARRIER, Assign, Block, Effect, For, If, Kernel, Statement, guarded, scalars
from fusion.lowering.simt.loops import spanned_loops
from fusion.lowering.simt.predicates import first_of_unbound
from fusion.lowering.simt.thread_groups import is_first_thread
from fusion.lowering.simt.tma_boxes import find_box
from fusion.scheduler.schedule.buffers import SHARED, Buffer, buffers_in, load
from fusion.scheduler.schedule.computes import Define, Store
from fusion.scheduler.schedule.nest import BLOCKS, THREADS, ParallelType
from fusion.scheduler.schedule.stages import Stage


def issue_tma_copies(kernel: Kernel) -> Kernel:
    if not any(stage.nest.bound_to(ParallelType.tma) for stage in kernel.schedule.stages):
        return kernel
    copies = _Copies(kernel)
    body = tuple(copies.block(kernel.body, ()))
    opening = (*copies.mbarriers, Effect("fence_mbarrier_init"))
    set_up = (*guarded(is_first_thread(kernel), opening), BARRIER) if copies.mbarriers else ()
    # The set-up overlaps the end of the previous kernel.
    return replace(kernel, body=(*set_up, *[GRIDDEPCONTROL_WAIT] * copies.has_maps, *body))


def _lone_copy(statement: Statement) -> Assign | None:
    """The assignment that TMA is to do, if the statement is that, or loops around nothing else."""
    while isinstance(statement, For) and len(statement.body) == 1:
        (statement,) = statement.body
    is_copy = isinstance(statement, Assign) and statement.stage and statement.stage.nest.bound_to(ParallelType.tma)
    return statement if is_copy else None  # type: ignore[return-value]


def _in_loops_of(nest: Statement, body: Block) -> Block:
    """`body` in place of the statement that the loops of `nest` are around."""
    return (replace(nest, body=_in_loops_of(nest.body[0], body)),) if isinstance(nest, For) else body


class _Copies:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.mbarriers: list[Effect] = []
        """The initialisation of each load's mbarrier."""
        self.has_maps = False

    def block(self, block: Block, enclosing: tuple[Scalar, ...]) -> Iterator[Statement]:
        """The block with its copies issued. `enclosing` are the indices of the loops around it."""
        waits: dict[Buffer, Effect] = {}
        for statement in block:
            if waits:
                yield from (waits.pop(buffer) for buffer in buffers_in(scalars((statement,))) if buffer in waits)
            if (copy := _lone_copy(statement)) is None:
                if isinstance(statement, For):
                    inside = (*enclosing, statement.index)
                    statement = replace(statement, body=tuple(self.block(statement.body, inside)))
                yield statement
                continue
            (target,), (source,), stage = copy.places, copy.values, copy.stage
            assert stage is not None
            if stage.nest.volume is ZERO:  # No tensor map describes an empty tensor.
                continue
            self.has_maps = True
            if isinstance(stage.computes[0], Store):
                yield from self._store(statement, stage, source)
            else:
                mbarrier = self._mbarrier(stage, target.attr)
                yield from _in_loops_of(statement, self._load(stage, target, mbarrier))
                parity = flatten(enclosing, [index.args[0] for index in enclosing]) % 2
                waits[target.attr] = Effect("mbarrier_wait", (mbarrier, ZERO, parity), reads=(target.attr,))
        yield from waits.values()

    def _mbarrier(self, stage: Stage, tile: Buffer) -> Buffer:
        """A new mbarrier, whose phase ends when all the boxes of the tile have arrived."""
        mbarrier = Buffer(f"{tile.name}_full", DataType.UInt64, SHARED)
        in_box = stage.nest.bound_to(ParallelType.tma)
        boxes = math.prod(axis.extent.value for axis in spanned_loops(stage, tile) if axis not in in_box)
        self.mbarriers.append(Effect("mbarrier_init", (mbarrier, ZERO, as_index(boxes))))
        return mbarrier

    def _load(self, stage: Stage, target: Scalar, mbarrier: Buffer) -> Block:
        """Loads one box. One that lies outside the domain only arrives."""
        (copy,) = stage.computes
        assert isinstance(copy, Define)
        box = find_box(stage.nest, copy.value, target, self.kernel)
        operands = (target.attr, box.start, mbarrier, ZERO, box.tensor_map, *box.corner)
        issue: Block = (
            Effect("mbarrier_arrive_expect_tx", (mbarrier, ZERO, as_index(box.tensor_map.box_bytes))),
            Effect("tma_load", operands, reads=(copy.value.attr,), writes=(target.attr,)),
        )
        issues = self._issues(stage)
        if (is_needed := all_of(x for x in conjuncts(box.is_needed) if x not in conjuncts(issues))) is not TRUE:
            issue = (If(is_needed, issue, (Effect("mbarrier_arrive", (mbarrier, ZERO)),)),)
        return guarded(issues, issue)

    def _store(self, nest: Statement, stage: Stage, source: Scalar) -> Iterator[Statement]:
        (copy,) = stage.computes
        assert isinstance(copy, Store)
        box = find_box(stage.nest, load(copy.buffer, copy.offset), source, self.kernel)
        operands = (source.attr, box.start, box.tensor_map, *box.corner)
        issue = Effect("tma_store", operands, reads=(source.attr,), writes=(copy.buffer,))
        issues = all_of([self._issues(stage), *first_of_unbound(stage, self.kernel, BLOCKS)])
        # The fence counts as a write, so that a barrier comes between it and the store.
        yield Effect("fence_proxy_async", writes=(source.attr,))
        stores = _in_loops_of(nest, guarded(box.is_needed, (issue,)))
        yield from guarded(issues, (*stores, Effect("tma_store_commit"), Effect("tma_store_wait<0>")))

    def _issues(self, stage: Stage) -> Scalar:
        """True in the threads that issue the stage's boxes: one for each index of its thread axes."""
        own = (loop for loop in stage.nest.loops if loop.binding in THREADS)
        has_box = (less(loop_index(loop, self.kernel.launch), loop.axis.extent) for loop in own)
        return all_of([*has_box, *first_of_unbound(stage, self.kernel, THREADS)])
