"""The block_quantize scheduler, for blockwise reductions along both axes or with a transposed result.

Such a kernel quantises a tensor for use as either operand of a GEMM. A thread block caches a square tile in registers,
reduces each scale block of it, and transposes results through shared memory.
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
from fusion.scheduler.gpu.shared_transpose import transpose_in_shared
from fusion.scheduler.schedule.blockwise import blockwise_stages, is_widened, shared_elements
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.nest import THREADS, Axis, Nest, ParallelType
from fusion.scheduler.schedule.stages import Schedule, Stage
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target, only_candidate

NAME = "block_quantize"

SIDE = 128
"""The rows, and the columns, of the tile that one thread block takes."""
WIDTH = 8
"""The elements in one vector."""
MAX_TRANSPOSED_BYTES = 4
"""The most bytes that the transposed results of one element may take, for a tile to fit shared memory."""


@dataclass(frozen=True)
class Params:
    """The shape of a thread block, and its trade between registers and occupancy."""

    row_threads: int = 16
    """The threads down the tile (`threadIdx.z`). Thread `z` takes the rows `z`, `z + row_threads` and so on."""
    min_blocks: int = 2
    keep_packed: bool = False
    """True if the tile is cached in its narrow input type, and widened at each use."""


def accept(formulas: Formulas) -> Rejection | None:
    if formulas.row_reductions or formulas.column_reductions or not formulas.blockwise:
        return Rejection("it does not reduce blocks alone")
    if (
        len({each.rows for each in formulas.blockwise} - {1}) > 1
        or len({each.columns for each in formulas.blockwise} - {1}) > 1
    ):
        return Rejection("its blocks have several heights or several widths")
    if sum(store.buffer.dtype.itemsize for store in transposed_stores(formulas)) > MAX_TRANSPOSED_BYTES:
        return Rejection("its transposed results do not fit shared memory")
    return None


def transposed_stores(formulas: Formulas) -> list[Store]:
    """The per-element stores that are contiguous along `rows`, and not along `columns` as the loads are."""
    per_element = (store for store in formulas.stores if formulas.columns.index in store.offset.variables)
    return [
        store
        for store in per_element
        if Access(store.buffer, store.offset, writes=True).is_contiguous_along(formulas.rows)
    ]


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Params:
    """Asks for a third resident block if a packed tile leaves room, as a block does not load while it reduces."""
    shared = shared_elements(formulas.blockwise, formulas.stores)
    can_pack = len(formulas.blockwise) == len(shared) == 1 and is_widened(shared[0])
    return Params(min_blocks=3, keep_packed=True) if can_pack else Params()


candidates = only_candidate(choose)


def shrink(params: Params) -> Params:
    """Halves the number of partial results that the column reductions pass through shared memory."""
    return replace(params, row_threads=max(params.row_threads // 2, 2), min_blocks=1)


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    block_rows = max(max(each.rows for each in formulas.blockwise), params.row_threads)
    block_columns = max(max(each.columns for each in formulas.blockwise), WIDTH)
    tiles = Nest.over(formulas.rows, formulas.columns).split(1, block_columns).split(1, SIDE // block_columns)
    tiles = tiles.split(0, block_rows).split(0, SIDE // block_rows).reorder([0, 3, 1, 2, 4, 5])
    tiles = tiles.merge(0, 1).bind(0, ParallelType.grid_x)
    _, block_row, row, block_column, column = tiles.axes
    nest = tiles.split_and_bind(4, ParallelType.block_x, (ParallelType.vectorize, WIDTH)).bind(3, ParallelType.block_y)
    nest = nest.split_and_bind(2, ParallelType.unroll, (ParallelType.block_z, params.row_threads)).bind(
        1, ParallelType.unroll
    )

    def loops_in_block(blocks: Blockwise) -> frozenset[Axis]:
        return nest.descendants(*[row] * (blocks.rows > 1), *[column] * (blocks.columns > 1))

    y, x = (flatten([a.index, b.index], [a.extent, b.extent]) for a, b in ((block_row, row), (block_column, column)))
    transposed = transposed_stores(formulas)
    lanes = VECTOR_BYTES // max((store.buffer.dtype.itemsize for store in transposed), default=1)
    to_shared, from_shared = transpose_in_shared((store.value for store in transposed), SIDE, (x, WIDTH), (y, lanes))
    direct = [store for store in formulas.stores if store not in transposed]
    # A thread's registers hold the elements and the column accumulators of one row of scale blocks, but not of several.
    by_block_row = any(each.rows > 1 and each.columns == 1 for each in formulas.blockwise)
    stages = blockwise_stages(
        formulas.blockwise,
        [*direct, *to_shared],
        nest,
        loops_in_block,
        position=2 if by_block_row else 0,
        keep_packed=params.keep_packed,
    )
    if transposed:
        threads = ((binding, axis.extent.value) for binding in reversed(THREADS) for axis in nest.bound_to(binding))
        transposed_nest = tiles.reorder([0, 3, 4, 1, 2]).merge(3, 4).merge(1, 2).merge(1, 2)
        transposed_nest = transposed_nest.split_and_bind(
            1, ParallelType.unroll, *threads, (ParallelType.vectorize, lanes)
        )
        stages.append(Stage(transposed_nest, tuple(store.map(Rewriter(from_shared)) for store in transposed)))
    shapes = " and ".join(f"{each.rows} x {each.columns}" for each in formulas.blockwise)
    summary = f"a register-cached {SIDE} x {SIDE} tile, reduced in {shapes} blocks"
    return Scheduled(Schedule(stages, summary, params.min_blocks))
