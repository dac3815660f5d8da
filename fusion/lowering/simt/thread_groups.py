"""Works out how the threads that reduce or scan together are laid out in warps, blocks and clusters."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from fusion.ir.arithmetic import all_of
from fusion.ir.index import flatten, less, product
from fusion.ir.scalar import ZERO, Scalar
from fusion.lowering.simt.kernel import Kernel
from fusion.scheduler.device import WARP
from fusion.scheduler.schedule.nest import THREADS, Axis, ParallelType
from fusion.scheduler.schedule.stages import Stage


@dataclass(frozen=True)
class ThreadGroup:
    """The threads that share one reduction or scan. A block may hold several such groups, as for several rows.

    The group's lanes in each warp combine their values by shuffles, into one partial result. The partial results then
    meet in shared memory.
    """

    lanes: int
    """The group's threads in one warp. It is 1 if the group does not line up with warps, so shuffles cannot be used."""
    lane_stride: int
    """The distance between the lane IDs of two of the group's threads that are neighbours."""
    lane: Scalar
    """This thread's position among the `lanes`."""
    partial: Scalar
    """The index of the partial result that this thread contributes to."""
    partials: int
    """The number of partial results in the group, over all its warps and blocks."""
    index: Scalar
    """The index of this thread's group among those in the block."""
    count: int
    """The number of groups in the block."""
    blocks: int
    """The number of blocks of a cluster that the group spans."""
    thread: Scalar
    """This thread's linear index in its block."""
    is_first_thread: Scalar
    """True in thread 0 of the block."""


def is_first_thread(kernel: Kernel) -> Scalar:
    return all_of(less(kernel.launch.get(dimension, ZERO), 1) for dimension in THREADS)


def thread_group(stage: Stage, axes: Collection[Axis], kernel: Kernel) -> ThreadGroup:
    """The group of threads along those of the stage's loops that are among `axes`."""
    reduced = {loop.binding for loop in stage.nest.loops if loop.axis in axes}

    def linear(dimensions: Iterable[ParallelType]) -> tuple[Scalar, int]:
        """The linear index over some launch dimensions, fastest first, and its extent."""
        slowest_first = [dimension for dimension in dimensions if dimension in kernel.launch][::-1]
        extents = [kernel.extent(dimension) for dimension in slowest_first]
        return flatten([kernel.launch[dimension] for dimension in slowest_first], extents), product(extents).value

    # Shuffles can reduce the first consecutive reduced dimensions, if those line up with the warps.
    threads = [dimension for dimension in THREADS if dimension in kernel.launch]
    skipped = list(itertools.takewhile(lambda dimension: dimension not in reduced, threads))
    shuffled = list(itertools.takewhile(reduced.__contains__, threads[len(skipped) :]))
    (position, size), stride = linear(shuffled), linear(skipped)[1]
    lined_up = (
        linear(threads)[1] % WARP == 0 and WARP % stride == 0 and 0 in (WARP % (size * stride), size * stride % WARP)
    )
    lanes = min(size, WARP // stride) if lined_up else 1
    rest, count = linear(each for each in (*THREADS, ParallelType.cluster) if each in reduced and each not in shuffled)
    partial, partials = rest * (size // lanes) + position // lanes, count * size // lanes
    index, groups = linear(dimension for dimension in THREADS if dimension not in reduced)
    blocks = linear(reduced & {ParallelType.cluster})[1]
    thread = linear(threads)[0]
    return ThreadGroup(
        lanes, stride, position % lanes, partial, partials, index, groups, blocks, thread, is_first_thread(kernel)
    )
