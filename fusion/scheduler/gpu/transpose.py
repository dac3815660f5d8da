"""Segments without reductions whose tensors are contiguous along different dims. Tiles turn in shared memory."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from fusion.ir.arithmetic import Rewriter
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import bounds, flatten, is_multiple, product
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import Scalar, find, find_outermost, walk
from fusion.scheduler.access import Access, major_accesses, round_up, size_class
from fusion.scheduler.device import Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu.shared_transpose import through_shared
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.nest import Axis, Nest, ParallelType
from fusion.scheduler.schedule.stages import Schedule, Stage
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target, cannot_shrink

NAME = "transpose"

SHORTEST_SIDE = 16
MAX_TILES = 4
"""How many values may pass through shared memory, each in a tile of its own."""


@dataclass(frozen=True)
class Params:
    side: int
    threads: int = 256


@dataclass(frozen=True)
class Planes:
    """The formulas over planes. The first output runs along `x`, and some other tensor along `y`."""

    batch: Axis
    y: Axis
    x: Axis
    along_y: tuple[Store, ...]
    along_x: tuple[Store, ...]
    turned: tuple[Scalar, ...]
    """What is computed along `y` and used along `x`."""

    @functools.cached_property
    def widths(self) -> tuple[int, int]:
        """The widest aligned vectors along `y` and along `x`. Here, misaligned ones are slower than short ones."""
        computed = [*self.turned, *(store.value for store in self.along_y)]
        loads = (Access(each.attr, each.args[0], writes=False) for each in find("load", computed))
        y_accesses = [*map(_written, self.along_y), *(each for each in loads if _crosses(each, self.y, self.x))]
        widest = VECTOR_BYTES // max(value.dtype.itemsize for value in self.turned)
        return _aligned_width(y_accesses, self.y, widest), _aligned_width(
            [*map(_written, self.along_x)], self.x, widest
        )


@functools.lru_cache(maxsize=256)
def find_planes(formulas: Formulas) -> Planes | None:
    dims = [Axis(f"dim{number}", extent) for number, extent in enumerate(formulas.row_dims)]
    if len(dims) < 2:
        return None
    unflattened = Rewriter({formulas.rows.index: flatten([dim.index for dim in dims], formulas.row_dims)})
    accesses = [replace(access, offset=unflattened(access.offset)) for access in major_accesses(formulas)]
    crossing = [
        (n, access) for n, dim in enumerate(dims[:-1]) for access in accesses if _crosses(access, dim, dims[-1])
    ]
    if not crossing:
        return None
    # `x` is all the dims inside the one that the crossing tensor runs along, so that short dims add up to a tile.
    split = crossing[0][0]
    batch, y, x = (
        Axis(name, product(formulas.row_dims[part]))
        for name, part in (("plane", slice(split)), ("y", slice(split, split + 1)), ("x", slice(split + 1, None)))
    )
    in_planes = Rewriter({formulas.rows.index: (batch.index * y.extent + y.index) * x.extent + x.index})
    stores = [store.map(in_planes) for store in formulas.stores]
    along_y = tuple(store for store in stores if _crosses(_written(store), y, x))
    along_x = tuple(store for store in stores if store not in along_y)
    return Planes(batch, y, x, along_y, along_x, _turned([store.value for store in along_x], y, x))


def _crosses(access: Access, y: Axis, x: Axis) -> bool:
    return x.index in access.offset.variables and access.is_contiguous_along(y) and not access.is_contiguous_along(x)


def _turned(values: list[Scalar], y: Axis, x: Axis) -> tuple[Scalar, ...]:
    """The largest subexpressions that load along `y` and never along `x`, at their narrowest."""
    wants_y: set[Scalar] = set()
    wants_x: set[Scalar] = set()
    for each in walk(values):
        access = Access(each.attr, each.args[0], writes=False) if each.op == "load" else None
        if (access and _crosses(access, y, x)) or wants_y.intersection(each.args):
            wants_y.add(each)
        elif access and y.index in each.variables and access.is_contiguous_along(x):
            wants_x.add(each)
        if wants_x.intersection(each.args):
            wants_x.add(each)
    found = find_outermost(
        values, lambda each: each in wants_y and each not in wants_x and each.dtype is not DataType.Index
    )
    widened = (each.op == "cast" and each.args[0].dtype.itemsize < each.dtype.itemsize for each in found)
    return tuple(dict.fromkeys(each.args[0] if wide else each for each, wide in zip(found, widened, strict=True)))


def accept(formulas: Formulas) -> Rejection | None:
    if (planes := find_planes(formulas)) is None:
        return Rejection("its tensors are all contiguous along the same dim")
    if min(bounds(planes.x.extent)[1], bounds(planes.y.extent)[1]) < SHORTEST_SIDE:
        return Rejection("a side is too short to fill a tile")
    if not 0 < len(planes.turned) <= MAX_TILES:
        return Rejection(f"{len(planes.turned)} values would pass through shared memory")
    return None


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Params:
    planes = find_planes(formulas)
    assert planes is not None
    tile_bytes = sum(value.dtype.itemsize for value in planes.turned)
    if tile_bytes > 8:
        return Params(32)
    sides, is_aligned = (
        [size_class(axis, sizes) for axis in (planes.x, planes.y)],
        min(planes.widths) * tile_bytes >= 16,
    )
    # Large tiles make long runs on both sides, if they are no emptier than small ones and there are enough of them.
    padded = {side: math.prod(round_up(each, side) for each in sides) for side in (64, 128)}
    plenty = size_class(formulas.rows, sizes) >= 4 * target.device.sm_count * 128 * 128
    if tile_bytes <= 2 and is_aligned and plenty and padded[128] <= 1.1 * padded[64]:
        return Params(128, 512)
    return Params(64, 512 if max(planes.widths) == 1 else 256)


shrink = cannot_shrink


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    planes = find_planes(formulas)
    assert planes is not None
    side = params.side
    tiled = Nest.over(planes.batch, planes.y, planes.x).split(2, side).split(1, side).reorder([0, 1, 3, 2, 4])
    tiled = tiled.merge(0, 1).merge(0, 1).bind(0, ParallelType.grid_x)
    _, y, x = tiled.axes
    y_width, x_width = (min(width, side * side // params.threads) for width in planes.widths)

    def threaded(nest: Nest, lanes: int) -> Nest:
        nest = nest.tile(2, ParallelType.serial, (ParallelType.vectorize, lanes)).merge(1, 2)
        return nest.tile(1, ParallelType.unswitch, (ParallelType.block_x, params.threads))

    fills, turned = through_shared(planes.turned, side, (y.index, y_width), (x.index, x_width))
    stages = [
        Stage(threaded(tiled.reorder([0, 2, 1]), y_width), (*fills, *planes.along_y)),
        Stage(threaded(tiled, x_width), tuple(store.map(Rewriter(turned)) for store in planes.along_x)),
    ]
    summary = f"{params.threads} threads turn a {side} x {side} tile in shared memory"
    return Scheduled(Schedule(stages, summary))


def _aligned_width(accesses: list[Access], axis: Axis, width: int) -> int:
    starts = (access.vector_start(axis, width) for access in accesses)
    aligned = width == 1 or all(start is not None and is_multiple(start, width) for start in starts)
    return width if aligned else _aligned_width(accesses, axis, width // 2)


def _written(store: Store) -> Access:
    return Access(store.buffer, store.offset, writes=True)
