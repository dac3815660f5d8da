"""Cuts a manual schedule into kernels at each reduction across the grid.

One kernel reduces within each block, and writes the blocks' partial results to a workspace. In the next kernel, each
block that needs a result combines those in a fixed order. No block waits for another, so the grid may be of any size,
and there are no atomics, so the outcome is the same on every run.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from fusion.ir.index import flatten, product
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, buffers_in, load, read
from fusion.scheduler.schedule.computes import Accumulate, Store, expressions, targets
from fusion.scheduler.schedule.nest import THREADS, Axis, Loop, Nest, ParallelType
from fusion.scheduler.schedule.stages import Stage

Draft: TypeAlias = tuple[Stage, frozenset[Axis]]
"""A stage that has no compute-at position yet, and the axes that it should share with its readers."""

_GRID = (ParallelType.grid_x, ParallelType.grid_y, ParallelType.grid_z)


def cut_at_grid_reductions(drafts: Sequence[Draft]) -> list[list[Draft]]:
    """The stages of each kernel, in launch order.

    A store is in the first kernel that can run it. Any other stage is in that one and in all the later ones, which
    compute it again if they read it.
    """
    ready: dict[Buffer, int] = {}
    placed: list[tuple[int, Draft]] = []
    for stage, wanted in drafts:
        kernel = max((ready.get(buffer, 0) for buffer in buffers_in(expressions(stage.computes))), default=0)
        if stage.reduced.intersection(stage.nest.bound_to(*_GRID)):
            partial, store, stage = _through_workspace(stage)
            placed += [(kernel, (partial, frozenset(partial.nest.axes))), (kernel, (store, frozenset()))]
            kernel += 1
        placed.append((kernel, (stage, wanted)))
        ready.update((buffer, kernel) for compute in stage.computes for buffer in targets(compute))

    def stages_of(kernel: int) -> list[Draft]:
        return [x for first, x in placed if first == kernel or (first < kernel and not _stores(x))]

    return [stages_of(kernel) for kernel in range(max(ready.values(), default=0) + 1)]


def _stores(draft: Draft) -> bool:
    return isinstance(draft[0].computes[0], Store)


def _through_workspace(stage: Stage) -> tuple[Stage, Stage, Stage]:
    """A reduction's stages: within a block, the store of that partial result, and the combination of all of them."""
    (reduction,) = stage.computes
    assert isinstance(reduction, Accumulate)
    (total,), nest = reduction.buffers, stage.nest
    blocks = [axis for axis in nest.bound_to(*_GRID) if axis in stage.reduced]
    threads = [loop for loop in nest.loops if loop.axis in stage.reduced and loop.binding in THREADS]
    results = [axis for axis in nest.axes if axis not in stage.reduced]
    in_block = stage.reduced.difference(blocks)

    # Neighbouring threads read neighbouring partial results, whether they share a result or each have their own.
    warps_reduce = any(loop.binding is ParallelType.block_x for loop in threads)
    order = [*results, *blocks] if warps_reduce else [*blocks, *results]
    extents = [axis.extent for axis in order]
    workspace = Buffer(f"partial_{total.name}", total.dtype, GLOBAL, product(extents))
    offset = flatten([axis.index for axis in order], extents)

    partial = replace(total, name=f"{total.name}_in_block")
    within = replace(stage, computes=(replace(reduction, buffers=(partial,)),), reduced=in_block)
    # The store's nest has no transforms, and so no bounds: a block that has no element stores the identity.
    outside = nest.without(in_block)
    store = Stage(Nest(outside.axes, outside.loops), (Store(workspace, offset, read(partial)),))
    combining = _over_partials(outside, blocks, threads)
    combine = replace(reduction, values=(load(workspace, offset),))
    return within, store, Stage(combining, (combine,), combining.descendants(*blocks))


def _over_partials(nest: Nest, blocks: Sequence[Axis], threads: Sequence[Loop]) -> Nest:
    """The nest with its loops over `blocks` merged, innermost, and spread over the threads that reduced together."""
    nest = replace(nest, loops=(*nest.without(blocks).loops, *map(Loop, blocks)))
    first = len(nest.loops) - len(blocks)
    for _ in blocks[1:]:
        nest = nest.merge(first, first + 1)
    slowest_first = sorted(threads, key=lambda loop: THREADS.index(loop.binding), reverse=True)
    factors = ((loop.binding, loop.axis.extent.value) for loop in slowest_first if loop.axis.extent.is_constant)
    return nest.split_and_bind(first, ParallelType.serial, *factors)
