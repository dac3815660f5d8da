"""The transpose scheduler, for pointwise segments whose tensors are contiguous along different dims.

A block computes a square tile along one axis, transposes it through shared memory, and finishes it along the other.
Loads and stores are then all coalesced.

If the output's rows are misaligned, each row of a tile can start up to a vector early, so that its stores are aligned.
The block then also computes a *halo*: one more vector's length along `x`, which the previous tile computes too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusion.ir.arithmetic import Rewriter
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import bounds, flatten, is_multiple, product, stride_of
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index, find, find_outermost, walk
from fusion.scheduler.access import Access, major_accesses, round_up, size_class
from fusion.scheduler.device import Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu.shared_transpose import transpose_in_shared, transpose_shifted
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.intrinsics import can_trap
from fusion.scheduler.schedule.nest import Axis, Nest, ParallelType
from fusion.scheduler.schedule.stages import Schedule, Stage
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target, cannot_shrink

NAME = "transpose"

SHORTEST_SIDE = 16
MAX_TILES = 4
"""The most values that may be transposed through shared memory, each in a tile of its own."""


@dataclass(frozen=True)
class Params:
    """A block of `threads` threads takes a `side` x `side` tile."""

    side: int
    threads: int = 256
    min_blocks: int = 1
    """The blocks that must fit one SM, so that some load while others compute and store."""
    shifts: bool = False
    """True if each row's stores are shifted to aligned vectors. The tile is then half as long along `x`."""


@dataclass(frozen=True)
class Planes:
    """The formulas as a batch of 2-D planes. The first output is contiguous along `x`, and another tensor along `y`."""

    batch: Axis
    y: Axis
    x: Axis
    along_y: tuple[Store, ...]
    """The stores that are contiguous along `y`. `along_x` has all the others."""
    along_x: tuple[Store, ...]
    transposed: tuple[Scalar, ...]
    """The values that are computed along `y` and used along `x`, and so go through shared memory."""

    @functools.cached_property
    def widths(self) -> tuple[int, int]:
        """The widest aligned vectors along `y` and along `x`. In a transpose, misaligned ones lose to narrow ones."""
        computed = [*self.transposed, *(store.value for store in self.along_y)]
        loads = (Access(each.attr, each.args[0], writes=False) for each in find("load", computed))
        y_accesses = [*map(_written, self.along_y), *(each for each in loads if _is_transposed(each, self.y, self.x))]
        widest = VECTOR_BYTES // max(value.dtype.itemsize for value in self.transposed)
        x_accesses = [*map(_written, self.along_x)]
        return _aligned_width(y_accesses, self.y, widest), _aligned_width(x_accesses, self.x, widest)

    @functools.cached_property
    def can_shift(self) -> bool:
        """True if the first store runs straight along `x`, and nothing would be stored twice from a halo."""
        first = self.along_x[0]
        is_straight = stride_of(first.offset, self.x.index) is ONE and not find("load", [first.offset])
        return is_straight and not (self.along_y or first.buffer.atomic or can_trap([first.offset]))


@functools.lru_cache(maxsize=256)
def find_planes(formulas: Formulas) -> Planes | None:
    """The formulas as planes, or None if no tensor is transposed relative to the first output."""
    dims = [Axis(f"dim{number}", extent) for number, extent in enumerate(formulas.row_dims)]
    if len(dims) < 2:
        return None
    unflattened = Rewriter({formulas.rows.index: flatten([dim.index for dim in dims], formulas.row_dims)})
    accesses = [replace(access, offset=unflattened(access.offset)) for access in major_accesses(formulas)]
    candidates = [
        (n, access) for n, dim in enumerate(dims[:-1]) for access in accesses if _is_transposed(access, dim, dims[-1])
    ]
    if not candidates:
        return None
    # `x` is all the dims inside the transposed tensor's contiguous one, so that short dims add up to a tile.
    split = candidates[0][0]
    batch, y, x = (
        Axis(name, product(formulas.row_dims[part]))
        for name, part in (("plane", slice(split)), ("y", slice(split, split + 1)), ("x", slice(split + 1, None)))
    )
    in_planes = Rewriter({formulas.rows.index: (batch.index * y.extent + y.index) * x.extent + x.index})
    stores = [store.map(in_planes) for store in formulas.stores]
    along_y = tuple(store for store in stores if _is_transposed(_written(store), y, x))
    along_x = tuple(store for store in stores if store not in along_y)
    return Planes(batch, y, x, along_y, along_x, _transposed_values([store.value for store in along_x], y, x))


def _is_transposed(access: Access, y: Axis, x: Axis) -> bool:
    """True if the access varies along `x`, but is contiguous along `y` instead."""
    return x.index in access.offset.variables and access.is_contiguous_along(y) and not access.is_contiguous_along(x)


def _transposed_values(values: list[Scalar], y: Axis, x: Axis) -> tuple[Scalar, ...]:
    """The largest subexpressions that load along `y` and never along `x`, before any cast that widens them."""
    wants_y: set[Scalar] = set()
    wants_x: set[Scalar] = set()
    for each in walk(values):
        access = Access(each.attr, each.args[0], writes=False) if each.op == "load" else None
        if (access and _is_transposed(access, y, x)) or wants_y.intersection(each.args):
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
    if not 0 < len(planes.transposed) <= MAX_TILES:
        return Rejection(f"{len(planes.transposed)} values would pass through shared memory")
    return None


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Params:
    planes = find_planes(formulas)
    assert planes is not None
    tile_bytes = sum(value.dtype.itemsize for value in planes.transposed)
    if tile_bytes > 8:
        return Params(32)
    sides = [size_class(axis, sizes) for axis in (planes.x, planes.y)]
    is_aligned = min(planes.widths) * tile_bytes >= 16
    # Large tiles give long contiguous accesses on both sides. They pay if there are many, with little padding.
    padded = {side: math.prod(round_up(each, side) for each in sides) for side in (64, 128)}
    plenty = size_class(formulas.rows, sizes) >= 4 * target.device.sm_count * 128 * 128
    if tile_bytes <= 2 and is_aligned and plenty and padded[128] <= 1.1 * padded[64]:
        # With fewer threads, each has more loads in flight, and shares the values of its columns among more rows.
        return Params(128, 256, 3) if max(x.dtype.itemsize for x in planes.transposed) == 1 else Params(128, 512, 2)
    y_width, x_width = planes.widths
    if tile_bytes == 2 and plenty and y_width == 8 and x_width == 1 and planes.can_shift and sides[1] > 64:
        return Params(128, 512, 3, shifts=True)
    return Params(64, 512 if max(planes.widths) == 1 or (tile_bytes <= 2 and min(planes.widths) <= 2) else 256)


def candidates(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Iterator[Params]:
    planes = find_planes(formulas)
    assert planes is not None
    yield choose(formulas, sizes, target)
    yield from (Params(64, 256), Params(64, 512), Params(128, 512, 2))
    if planes.can_shift:
        yield Params(128, 512, 3, shifts=True)
    yield Params(32, 128)


shrink = cannot_shrink


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    planes = find_planes(formulas)
    assert planes is not None
    side, (y_width, x_width) = params.side, planes.widths
    x_side, halo, shift = side, 0, ZERO
    if params.shifts:
        first = planes.along_x[0]
        x_side, x_width = side // 2, VECTOR_BYTES // first.buffer.dtype.itemsize
        halo, shift = x_width, (first.offset - planes.x.index + first.buffer.misalignment) % x_width
    y_width, x_width = (min(width, side * x_side // params.threads) for width in (y_width, x_width))

    def tiled(shift: Scalar) -> Nest:
        nest = Nest.over(planes.batch, planes.y, planes.x).widen(2, planes.x.extent + max(halo - 1, 0), shift)
        nest = nest.split(2, x_side - halo).split(1, side).reorder([0, 1, 3, 2, 4])
        return nest.merge(0, 1).merge(0, 1).bind(0, ParallelType.grid_x)

    def threaded(nest: Nest, lanes: int) -> Nest:
        nest = nest.split_and_bind(2, ParallelType.serial, (ParallelType.vectorize, lanes)).merge(1, 2)
        return nest.split_and_bind(1, ParallelType.unswitch, (ParallelType.block_x, params.threads))

    loading, storing = tiled(as_index(halo)).with_halo(2, halo), tiled(shift).widen(2, as_index(x_side), ZERO)
    _, y, x = loading.axes
    if params.shifts:
        shifted = storing.axes[2].index + halo - shift
        to_shared, from_shared = transpose_shifted(planes.transposed, (x, y), shifted)
    else:
        to_shared, from_shared = transpose_in_shared(planes.transposed, side, (y.index, y_width), (x.index, x_width))
    stages = [
        Stage(threaded(loading.reorder([0, 2, 1]), y_width), (*to_shared, *planes.along_y)),
        Stage(threaded(storing, x_width), tuple(store.map(Rewriter(from_shared)) for store in planes.along_x)),
    ]
    summary = f"{params.threads} threads transpose a {side} x {x_side} tile in shared memory"
    return Scheduled(Schedule(stages, summary + ", and shift its rows" * params.shifts, params.min_blocks))


def _aligned_width(accesses: list[Access], axis: Axis, width: int) -> int:
    starts = (access.vector_start(axis, width) for access in accesses)
    aligned = width == 1 or all(start is not None and is_multiple(start, width) for start in starts)
    return width if aligned else _aligned_width(accesses, axis, width // 2)


def _written(store: Store) -> Access:
    return Access(store.buffer, store.offset, writes=True)
