"""How the threads that reduce or scan together lie in warps, blocks and clusters."""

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
class Team:
    """The threads that work together. `lanes` of them, `stride` apart in a warp, make up each part."""

    lanes: int
    stride: int
    lane: Scalar
    part: Scalar
    parts: int
    team: Scalar
    teams: int
    blocks: int
    thread: Scalar
    """The thread's number in its block."""
    is_first_thread: Scalar


def is_first_thread(kernel: Kernel) -> Scalar:
    return all_of(less(kernel.launch.get(dimension, ZERO), 1) for dimension in THREADS)


def find_team(stage: Stage, axes: Collection[Axis], kernel: Kernel) -> Team:
    """The threads along those of the stage's loops that are among `axes`."""
    reduced = {loop.binding for loop in stage.nest.loops if loop.axis in axes}

    def linear(dimensions: Iterable[ParallelType]) -> tuple[Scalar, int]:
        slowest_first = [dimension for dimension in dimensions if dimension in kernel.launch][::-1]
        extents = [kernel.extent(dimension) for dimension in slowest_first]
        return flatten([kernel.launch[dimension] for dimension in slowest_first], extents), product(extents).value

    # Shuffles serve the first run of reduced dimensions, if it lines up with the warps.
    threads = [dimension for dimension in THREADS if dimension in kernel.launch]
    skipped = list(itertools.takewhile(lambda dimension: dimension not in reduced, threads))
    run = list(itertools.takewhile(reduced.__contains__, threads[len(skipped) :]))
    (position, size), stride = linear(run), linear(skipped)[1]
    lined_up = (
        linear(threads)[1] % WARP == 0 and WARP % stride == 0 and 0 in (WARP % (size * stride), size * stride % WARP)
    )
    lanes = min(size, WARP // stride) if lined_up else 1
    rest, count = linear(each for each in (*THREADS, ParallelType.cluster) if each in reduced and each not in run)
    part, parts = rest * (size // lanes) + position // lanes, count * size // lanes
    team, teams = linear(dimension for dimension in THREADS if dimension not in reduced)
    blocks = linear(reduced & {ParallelType.cluster})[1]
    thread = linear(threads)[0]
    return Team(lanes, stride, position % lanes, part, parts, team, teams, blocks, thread, is_first_thread(kernel))
