"""The CPU's transpose scheduler, for tensors that are contiguous along different dims. Tiles are transposed in L1."""

from __future__ import annotations

from collections.abc import Iterator

from fusion.ir.arithmetic import Rewriter
from fusion.ir.evaluate import Evaluator
from fusion.scheduler.cpu.simd import grain_size
from fusion.scheduler.device import Processor
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu import transpose
from fusion.scheduler.schedule.buffers import Buffer, read
from fusion.scheduler.schedule.computes import Define
from fusion.scheduler.schedule.nest import Nest, ParallelType
from fusion.scheduler.schedule.stages import Schedule, Stage
from fusion.scheduler.target import Scheduled, Target, cannot_shrink

NAME = "transpose"

SIDES = (128, 64)
"""The extents of a tile along `y` and along `x`, the two axes of the GPU scheduler's `Planes`."""

accept = transpose.accept


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Processor]) -> tuple[int, int]:
    return SIDES


def candidates(formulas: Formulas, sizes: Evaluator, target: Target[Processor]) -> Iterator[tuple[int, int]]:
    yield from (SIDES, (64, 64), (32, 32), (64, 128), (256, 32))


shrink = cannot_shrink


def schedule(formulas: Formulas, params: tuple[int, int]) -> Scheduled:
    planes, (height, width) = transpose.find_planes(formulas), params
    assert planes is not None
    nest = Nest.over(planes.batch, planes.y, planes.x).split(2, width).split(1, height).reorder([0, 1, 3, 2, 4])
    nest = nest.merge(0, 1).merge(0, 1).bind(0, ParallelType.grid_x)
    tiles = tuple(Define(Buffer(f"tile{number}", x.dtype), x) for number, x in enumerate(planes.transposed))
    transposed = Rewriter({tile.value: read(tile.buffer) for tile in tiles})
    stages = [
        Stage(nest.reorder([0, 2, 1]).bind(2, ParallelType.vectorize), (*tiles, *planes.along_y)),
        Stage(nest.bind(2, ParallelType.vectorize), tuple(store.map(transposed) for store in planes.along_x)),
    ]
    return Scheduled(
        Schedule(stages, f"tiles of {height} x {width} elements are transposed in L1", grain=grain_size(height * width))
    )
