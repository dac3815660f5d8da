"""The partial results that attention kernels leave in FP32 workspaces, and the pointwise kernels that finish them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fusion.ir.arithmetic import Rewriter, apply, substitute
from fusion.ir.dtypes import DataType
from fusion.ir.index import ceil_divide, flatten, product, unflatten
from fusion.ir.scalar import ONE, Scalar, as_index
from fusion.scheduler.attention.config import BackwardConfig, split_axis
from fusion.scheduler.attention.formulas import D_KEY, D_QUERY, D_VALUE, LOG_SUM, OUTPUT, ROW_MAX, AttentionFormulas
from fusion.scheduler.attention.softmax import FLOAT_ONE, FLOAT_ZERO, MINUS_INFINITY, add, fma, mul, sub, where
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, load
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.nest import Axis

BLOCK_ROWS, BLOCK_COLUMNS = 16, 8
"""The queries' gradient is summed in blocks of this shape, which are those of an accumulator."""


def with_split_keys(f: AttentionFormulas, splits: int) -> tuple[AttentionFormulas, list[Formulas]]:
    """Makes each split store its own results, and gives the kernels that join those through their log-sum-exp."""
    rows, split = (f.batch, f.head, f.query), split_axis(splits)
    stores = [_partial(OUTPUT, *rows, split, f.value_dim), *(_partial(x, *rows, split) for x in (ROW_MAX, LOG_SUM))]
    outputs, maxima, log_sums = (_in_each_split(each, split) for each in stores)
    row_max = functools.reduce(functools.partial(apply, "maximum"), maxima)
    centre = where(apply("eq", row_max, MINUS_INFINITY), FLOAT_ZERO, row_max)
    weights = [apply("exp", add(sub(x, centre), log_sum), approximate=True) for x, log_sum in zip(maxima, log_sums)]
    total = functools.reduce(add, weights)
    total = where(apply("eq", total, FLOAT_ZERO), FLOAT_ONE, total)
    weighted = functools.reduce(lambda sofar, pair: fma(*pair, sofar), zip(weights, outputs), FLOAT_ZERO)
    joins = [
        *_finish(f, (*rows, f.value_dim), {OUTPUT: apply("div", weighted, total, approximate=True)}),
        *_finish(f, rows, {ROW_MAX: row_max, LOG_SUM: apply("log", total)}),
    ]
    return replace(f, stores=tuple(stores)), [replace(each, joins_key_splits=True) for each in joins]


def with_split_heads(f: AttentionFormulas, splits: int) -> tuple[AttentionFormulas, list[Formulas]]:
    """Makes each split of the query heads store its own dK and dV, and gives the kernels that add those up."""
    stores, split = list(f.stores), split_axis(splits)
    sums: list[Formulas] = []
    for result, matrix in ((D_KEY, f.keys), (D_VALUE, f.values)):
        if store := f.store_of(result):
            partial = stores[stores.index(store)] = _partial(result, split, *matrix.axes)
            sums += _finish(f, matrix.axes, {result: functools.reduce(add, _in_each_split(partial, split))})
    return replace(f, stores=tuple(stores)), sums


def with_summed_query_gradient(
    f: AttentionFormulas, config: BackwardConfig
) -> tuple[AttentionFormulas, Buffer, list[Formulas]]:
    """Makes CTAs add to a workspace, which must start as zeros, and gives the kernel that scales and rounds it.

    For atomics, a block's even queries come before its odd ones, so that one instruction of a warp adds to one line.
    """
    tile_queries, q, d = config.tile_queries, f.query.index, f.dim.index
    row = q % BLOCK_ROWS if config.atoms.has_tma else q % 2 * (BLOCK_ROWS // 2) + q // 2 % (BLOCK_ROWS // 2)
    blocks = ceil_divide(f.query.extent, tile_queries) * (tile_queries // BLOCK_ROWS), f.dim.extent // BLOCK_COLUMNS
    shape = f.batch.extent, f.head.extent, *blocks, as_index(BLOCK_ROWS), as_index(BLOCK_COLUMNS)
    index = f.batch.index, f.head.index, q // BLOCK_ROWS, d // BLOCK_COLUMNS, row, d % BLOCK_COLUMNS
    sums = Store(Buffer("d_query_sums", DataType.Float, GLOBAL, product(shape)), flatten(index, shape), D_QUERY)
    rounding = _finish(f, f.queries.axes, {D_QUERY: mul(load(sums.buffer, sums.offset), f.scale)})
    stores = tuple(sums if each is f.store_of(D_QUERY) else each for each in f.stores)
    return replace(f, stores=stores), sums.buffer, list(rounding)


def zeroing(buffer: Buffer) -> Formulas:
    element = Axis("element", buffer.size)
    return _pointwise([element], [Store(replace(buffer, atomic=None), element.index, FLOAT_ZERO)])


def _partial(result: Scalar, *axes: Axis) -> Store:
    shape = [axis.extent for axis in axes]
    buffer = Buffer(f"partial_{result.attr.name}", DataType.Float, GLOBAL, product(shape))
    return Store(buffer, flatten([axis.index for axis in axes], shape), result)


def _in_each_split(store: Store, split: Axis) -> list[Scalar]:
    return [load(store.buffer, substitute(store.offset, {split.index: as_index(n)})) for n in range(split.extent.value)]


def _finish(f: AttentionFormulas, axes: Sequence[Axis], values: dict[Scalar, Scalar]) -> Iterator[Formulas]:
    """The kernel that stores those of these results that are used, if any is."""
    if stores := [store.map(Rewriter(values)) for store in map(f.store_of, values) if store]:
        yield _pointwise(axes, stores)


def _pointwise(axes: Sequence[Axis], stores: Iterable[Store]) -> Formulas:
    shape = [axis.extent for axis in axes]
    rows = Axis("row", product(shape))
    flat = Rewriter({axis.index: at for axis, at in zip(axes, unflatten(rows.index, shape)) if axis.index.variables})
    return Formulas(rows, Axis("column", ONE), tuple(each.map(flat) for each in stores))
