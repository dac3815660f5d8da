"""Block reductions in both directions, or with a transposed result: quantisation for both operands of a matmul.

A block of threads holds a square tile in registers, reduces each block of it, and turns transposed results in shared
memory.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusion.ir.arithmetic import Rewriter
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import flatten
from fusion.ir.layout import VECTOR_BYTES
from fusion.scheduler.access import Access
from fusion.scheduler.device import Device
from fusion.scheduler.formulas import Blockwise, Formulas
from fusion.scheduler.gpu.shared_transpose import through_shared
from fusion.scheduler.schedule.blockwise import block_stages, is_widened, shared_elements
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.nest import THREADS, Axis, Nest, ParallelType
from fusion.scheduler.schedule.stages import Schedule, Stage
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target

NAME = "tile"

SIDE = 128
WIDTH = 8
TURNED_BYTES = 4
"""The most bytes that the transposed results of one element may take."""


@dataclass(frozen=True)
class Params:
    rows: int = 16
    """Threads down the tile. Each has every so many of its rows."""
    min_blocks: int = 2
    keep_packed: bool = False


def accept(formulas: Formulas) -> Rejection | None:
    if formulas.row_reductions or formulas.column_reductions or not formulas.blockwise:
        return Rejection("it does not reduce blocks alone")
    if (
        len({each.rows for each in formulas.blockwise} - {1}) > 1
        or len({each.columns for each in formulas.blockwise} - {1}) > 1
    ):
        return Rejection("its blocks have several heights or several widths")
    if sum(store.buffer.dtype.itemsize for store in transposed_stores(formulas)) > TURNED_BYTES:
        return Rejection("its transposed results do not fit shared memory")
    return None


def transposed_stores(formulas: Formulas) -> list[Store]:
    per_element = (store for store in formulas.stores if formulas.columns.index in store.offset.variables)
    return [
        store
        for store in per_element
        if Access(store.buffer, store.offset, writes=True).is_contiguous_along(formulas.rows)
    ]


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Params:
    """A block does not load while it reduces, so more should be resident, if packed elements leave them room."""
    shared = shared_elements(formulas.blockwise, formulas.stores)
    packs = len(formulas.blockwise) == len(shared) == 1 and is_widened(shared[0])
    return Params(min_blocks=3, keep_packed=True) if packs else Params()


def shrink(params: Params) -> Params:
    """Parameters that exchange half as many of the columns' partial results through shared memory."""
    return replace(params, rows=max(params.rows // 2, 2), min_blocks=1)


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    height = max(max(each.rows for each in formulas.blockwise), params.rows)
    width = max(max(each.columns for each in formulas.blockwise), WIDTH)
    tiles = Nest.over(formulas.rows, formulas.columns).split(1, width).split(1, SIDE // width)
    tiles = tiles.split(0, height).split(0, SIDE // height).reorder([0, 3, 1, 2, 4, 5])
    tiles = tiles.merge(0, 1).bind(0, ParallelType.grid_x)
    _, block_row, row, block_column, column = tiles.axes
    nest = tiles.tile(4, ParallelType.block_x, (ParallelType.vectorize, WIDTH)).bind(3, ParallelType.block_y)
    nest = nest.tile(2, ParallelType.unroll, (ParallelType.block_z, params.rows)).bind(1, ParallelType.unroll)

    def inside(blocks: Blockwise) -> frozenset[Axis]:
        return nest.descendants(*[row] * (blocks.rows > 1), *[column] * (blocks.columns > 1))

    y, x = (flatten([a.index, b.index], [a.extent, b.extent]) for a, b in ((block_row, row), (block_column, column)))
    transposed = transposed_stores(formulas)
    lanes = VECTOR_BYTES // max((store.buffer.dtype.itemsize for store in transposed), default=1)
    fills, turned = through_shared((store.value for store in transposed), SIDE, (x, WIDTH), (y, lanes))
    straight = [store for store in formulas.stores if store not in transposed]
    # A thread's registers hold the elements and the columns' totals of one row of blocks, but not of several.
    by_block_row = any(each.rows > 1 and each.columns == 1 for each in formulas.blockwise)
    stages = block_stages(
        formulas.blockwise,
        [*straight, *fills],
        nest,
        inside,
        position=2 if by_block_row else 0,
        keep_packed=params.keep_packed,
    )
    if transposed:
        threads = ((binding, axis.extent.value) for binding in reversed(THREADS) for axis in nest.bound_to(binding))
        across = tiles.reorder([0, 3, 4, 1, 2]).merge(3, 4).merge(1, 2).merge(1, 2)
        across = across.tile(1, ParallelType.unroll, *threads, (ParallelType.vectorize, lanes))
        stages.append(Stage(across, tuple(store.map(Rewriter(turned)) for store in transposed)))
    shapes = " and ".join(f"{each.rows} x {each.columns}" for each in formulas.blockwise)
    return Scheduled(
        Schedule(stages, f"a block holds a {SIDE} x {SIDE} tile, and reduces its {shapes} blocks", params.min_blocks)
    )
