"""Turns a segment's formulas into a `GemmProblem`, or says why TMA and the tensor cores cannot take them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fusion.ir.dtypes import DataType
from fusion.ir.index import is_multiple, stride_of
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ONE, TRUE, Scalar, find, walk
from fusion.ir.tensor import GroupedBy
from fusion.scheduler.contraction import Contraction
from fusion.scheduler.formulas import Blockwise, Formulas
from fusion.scheduler.gemm.column_sums import split_off_column_sums
from fusion.scheduler.gemm.config import MAX_TILE_N, MMA_M
from fusion.scheduler.gemm.dequantization import QuantizedWeight, quantized_weight
from fusion.scheduler.gemm.groups import padding_tile_stores
from fusion.scheduler.gemm.problem import GemmProblem, RowSums, TermViews
from fusion.scheduler.gemm.vectors import VECTOR_WORDS, WORD_BYTES, BroadcastVector
from fusion.scheduler.schedule.blockwise import cache_in_registers, shared_elements
from fusion.scheduler.schedule.buffers import Buffer, buffers_in
from fusion.scheduler.schedule.computes import Define, Store, expressions
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.segment import Rejection
from fusion.scheduler.tma import (
    SWIZZLE_BYTES,
    TmaView,
    gathered_view_of,
    granularity,
    paged_vector_view,
    paged_view_of,
    sliding,
    view_of,
)

SHORT_K_BYTES = 4 * SWIZZLE_BYTES
"""Up to this K, the mainloop is too short to hide the latency of the epilogue's broadcast vectors."""


class _Side(NamedTuple):
    """A with the axis M, or B with the axis N."""

    axis: Axis
    operands: tuple[Scalar, ...]
    scales: tuple[Scalar, ...]


@functools.lru_cache(maxsize=1024)
def analyze(formulas: Formulas, swap_ab: bool) -> GemmProblem | Rejection:
    contraction = formulas.contraction
    assert contraction is not None
    formulas, column_sums = split_off_column_sums(formulas)
    if by_subtile := _can_reduce_subtiles(formulas):
        cached, blockwise, all_stores = tuple[Define, ...](), next(iter(formulas.blockwise), None), formulas.stores
    else:
        cached, blockwise, all_stores = _cache_shared_values(formulas)
    reduces = blockwise or formulas.row_reductions or column_sums
    if contraction.dequantizes and (reduces or not swap_ab):
        return Rejection("a kernel that dequantises computes the transposed result, which its epilogue cannot reduce")
    if swap_ab and (reduces or contraction.grouped_by in (GroupedBy.ROW_IDS, GroupedBy.M)):
        return Rejection("groups must lie along M, and reductions need the rows there too")
    sides = [
        _Side(formulas.rows, contraction.a, contraction.a_scales),
        _Side(formulas.columns, contraction.b, contraction.b_scales),
    ][:: -1 if swap_ab else 1]
    m, n = (side.axis for side in sides)
    groups = contraction.groups
    alignment = {m: groups.grouping.alignment if groups and groups.stored_rows else 0, n: 0}

    if isinstance(quantized := _quantized_weights(contraction, m), Rejection):
        return quantized
    a = tuple(each.view for each in quantized) or _operand_views(sides[0], contraction, alignment[m])
    b = _operand_views(sides[1], contraction, alignment[n])
    if isinstance(a, Rejection):
        return a
    if isinstance(b, Rejection):
        return b
    if isinstance(other_terms := _other_terms(formulas, swap_ab, a[0], b[0]), Rejection):
        return other_terms
    if formulas.row_reductions and (a[0].inner != contraction.k or a[0].buffer.dtype.itemsize != 2):
        return Rejection("only the rows of a 16-bit operand that is contiguous along K are summed as it is multiplied")

    def vector(loads: tuple[Scalar, ...], axis: Axis, *, may_use_tma: bool) -> BroadcastVector:
        slack = _tma_slack(loads, axis, alignment[axis]) if may_use_tma else None
        # Threads read the values of their columns in aligned pairs, so those boxes cannot start early.
        slack = None if slack and axis is n else slack
        shared_by = granularity(loads, axis, math.gcd(alignment[axis], MAX_TILE_N))
        paged = _paged_vector(loads, axis, alignment[axis]) if may_use_tma and axis is m else None
        return BroadcastVector(loads, axis, axis is n, shared_by, slack, paged)

    loads = (x for x in formulas.loads if not contraction.k.index.variables & x.variables)
    inputs = tuple(x for x in loads if m.index.variables | n.index.variables <= x.args[0].variables)
    row_stores = tuple(x for x in all_stores if not n.index.variables <= x.offset.variables)
    stores = tuple(x for x in all_stores if x not in row_stores)
    addressable = list(_tma_accesses(inputs, stores, (n, m), contraction.batch, alignment[m]))
    needed_early = find("load", expressions([*cached, *blockwise.computes] if blockwise and not by_subtile else ()))
    return GemmProblem(
        contraction,
        m,
        n,
        a,
        b,
        scales=tuple(vector(side.scales, side.axis, may_use_tma=True) for side in sides if side.scales),
        stores=stores,
        inputs=inputs,
        tma_accesses=tuple((x, view) for x, view in addressable if x not in needed_early),
        vectors=tuple(vector((x,), axis, may_use_tma=_may_use_tma(x, formulas)) for x, axis in _vector_loads(formulas)),
        blockwise=blockwise,
        reduces_subtiles=by_subtile,
        blockwise_inputs=tuple(view for x, view in addressable if x in needed_early),
        cached=cached,
        row_sums=RowSums(formulas.row_reductions, row_stores) if formulas.row_reductions else None,
        column_sums=column_sums,
        padding_tile_stores=padding_tile_stores(formulas),
        other_terms=other_terms,
        quantized=quantized,
    )


def operand_view(x: Scalar, axis: Axis, k: Axis, batch: Axis, alignment: int) -> TmaView | Rejection:
    """The view through which TMA loads the operand `x`, whose other axis than `k` is `axis`.

    Where groups make tiles start at other rows than multiples of their size, `alignment` divides each such start.
    Otherwise it is 0.
    """
    if x.args[1] is not TRUE:
        return gathered_view_of(x.attr, x.args[0], (k, axis))
    is_paged = bool(find("checked", [x]))
    view = paged_view_of(x.attr, x.args[0], k, axis) if is_paged else view_of(x.attr, x.args[0], (k, axis), batch)
    if isinstance(view, Rejection):
        return Rejection(f"TMA cannot address an operand: {view.reason}")
    if view.inner != k and x.dtype.itemsize != 2:
        return Rejection(f"tensor cores read {'TF32' if x.dtype is DataType.Float else '8-bit'} operands only along K")
    if view.tensor_map(SWIZZLE_BYTES // x.dtype.itemsize, MMA_M) is None:
        return Rejection("TMA cannot address an operand: a tile would straddle two of its dims")
    if not _can_start_at(view, axis, alignment):
        return Rejection("TMA cannot address an operand from where its groups may start")
    return view


def _operand_views(side: _Side, contraction: Contraction, alignment: int) -> tuple[TmaView, ...] | Rejection:
    views, groups = [], contraction.groups
    for x in side.operands:
        view = operand_view(x, side.axis, contraction.k, contraction.batch, alignment)
        if isinstance(view, TmaView) and groups and groups.grouping.splits_k_tiles(SWIZZLE_BYTES // x.dtype.itemsize):
            view = sliding(view, contraction.k)
        if isinstance(view, Rejection):
            return view
        views.append(view)
    if len({view.inner for view in views}) > 1:
        return Rejection("the operands of its two matmuls lie differently in memory")
    return tuple(views)


def _quantized_weights(contraction: Contraction, rows: Axis) -> tuple[QuantizedWeight, ...] | Rejection:
    weights = []
    for value in contraction.b if contraction.dequantizes else ():
        if isinstance(weight := quantized_weight(value, rows, contraction.k, contraction.batch), Rejection):
            return weight
        weights.append(weight)
    if len({(each.codes.dtype, each.codes_per_element) for each in weights}) > 1:
        return Rejection("the weights of its two matmuls have different kinds of codes")
    return tuple(weights)


def _other_terms(formulas: Formulas, swap_ab: bool, *longest: TmaView) -> tuple[TermViews, ...] | Rejection:
    """The further terms of a sum of products. Their tiles take the stages of the `longest` term's A and B."""
    contraction, terms = formulas.contraction, []
    assert contraction is not None
    for k, a, b in contraction.other_terms:
        sides = [_Side(formulas.rows, a, ()), _Side(formulas.columns, b, ())][:: -1 if swap_ab else 1]
        views = []
        for side, like in zip(sides, longest, strict=True):
            if isinstance(own := _operand_views(side, replace(contraction, k=k), 0), Rejection):
                return own
            if (own[0].inner == k) != (like.inner == contraction.k):
                return Rejection("the terms of its sum of products lie differently in memory")
            views.append(own)
        terms.append(TermViews(k, *views))
    return tuple(terms)


def _tma_accesses(
    inputs: tuple[Scalar, ...], stores: tuple[Store, ...], plane: tuple[Axis, Axis], batch: Axis, alignment: int
) -> Iterator[tuple[Scalar | Store, TmaView]]:
    accesses: list[tuple[Scalar | Store, Buffer, Scalar]] = [
        *((x, x.attr, x.args[0]) for x in inputs if x.args[1] is TRUE),
        *((x, x.buffer, x.offset) for x in stores),
    ]
    for access, buffer, offset in accesses:
        view = view_of(buffer, offset, plane, batch)
        if isinstance(view, TmaView) and _has_whole_rows(view) and _can_start_at(view, plane[1], alignment):
            yield access, view


def _can_start_at(view: TmaView, axis: Axis, alignment: int) -> bool:
    """True if a box can start at any multiple of `alignment` along `axis`."""
    if view.pages:
        return alignment % view.pages.size == 0
    is_aligned = view.inner is not axis or alignment * view.buffer.dtype.itemsize % VECTOR_BYTES == 0
    return not alignment or (is_aligned and sum(dim.axis is axis for dim in view.dims) == 1)


def _has_whole_rows(view: TmaView) -> bool:
    """True if rows end at multiples of 16 bytes. Otherwise a TMA store could write past the end of a row."""
    return is_multiple(view.dims[0].extent * view.buffer.dtype.itemsize, VECTOR_BYTES)


def _can_reduce_subtiles(formulas: Formulas) -> bool:
    """True if the blockwise reductions read an input tile beside the stores, and no total is needed before the end."""
    reductions = [each for blockwise in formulas.blockwise for each in blockwise.reductions]
    reduced, stored = [value for each in reductions for value in each.values], [*expressions(formulas.stores)]
    loads = find("load", reduced) if stored else ()
    has_tile = any({formulas.rows.index, formulas.columns.index} <= x.variables for x in loads)
    return has_tile and {each.buffers[0] for each in reductions}.isdisjoint(buffers_in([*reduced, *stored]))


def _cache_shared_values(formulas: Formulas) -> tuple[tuple[Define, ...], Blockwise | None, tuple[Store, ...]]:
    """Finds the values that both the blockwise reductions and the stores need, and makes both of those read them.

    Nothing is cached unless the values can replace the accumulator, so that they take no further registers.
    """
    assert formulas.contraction is not None
    results, blockwise = set(formulas.contraction.results), next(iter(formulas.blockwise), None)
    if blockwise is None:
        return (), None, formulas.stores
    totals = {each.buffers[0] for each in blockwise.reductions}

    def precedes_reductions(x: Scalar) -> bool:
        return not results.isdisjoint(needed := buffers_in([x])) and totals.isdisjoint(needed)

    shared = shared_elements([blockwise], formulas.stores, precedes_reductions)
    # A store that only rounds what is reduced keeps less in its own value.
    stored = [store.value for store in formulas.stores if shared and precedes_reductions(store.value)]
    options = ((*cache_in_registers("cached", values, packed=True), values is shared) for values in (shared, stored))
    for cached, rewrite, is_reduced in sorted(options, key=lambda option: _cached_bytes(option[0])):
        stores = tuple(store.map(rewrite) for store in formulas.stores)
        fits = _cached_bytes(cached) <= sum(x.dtype.itemsize for x in results)
        if not (fits and results.isdisjoint(buffers_in(expressions(stores)))):
            continue
        if not is_reduced:  # The reductions' terms are then computed in the same statement, and are used up at once.
            terms = filter(precedes_reductions, expressions(blockwise.reductions))
            passing, rewrite = cache_in_registers("term", list(terms), packed=False)
            cached += passing
        return cached, replace(blockwise, reductions=tuple(x.map(rewrite) for x in blockwise.reductions)), stores
    return (), blockwise, formulas.stores


def _cached_bytes(cached: tuple[Define, ...]) -> int:
    return sum(each.buffer.dtype.itemsize for each in cached)


def _vector_loads(formulas: Formulas) -> Iterator[tuple[Scalar, Axis]]:
    """The epilogue's loads that are worth staging as broadcast vectors, each with the one axis that it varies along."""
    contraction, axes = formulas.contraction, (formulas.rows, formulas.columns)
    assert contraction is not None
    if (
        _k_fits(contraction, SHORT_K_BYTES)
        and contraction.grouped_by is not GroupedBy.K
        and not (formulas.row_reductions or contraction.other_terms)
    ):
        loads = set(formulas.loads)
        for x in walk(expressions(formulas.computes), loads):
            along = [axis for axis in axes if axis.index in x.variables]
            is_known_early = x in loads and not find("read", [x]) and x.args[1] is TRUE
            if is_known_early and x.dtype.itemsize == WORD_BYTES and len(along) == 1:
                yield x, along[0]


def _may_use_tma(vector: Scalar, formulas: Formulas) -> bool:
    """True if TMA may load this vector of the epilogue.

    TMA would load it with every k-tile, so there must be only one. Past the last row, a box brings whatever follows in
    memory, so the values must not be indices that are checked.
    """
    assert formulas.contraction is not None
    is_index = vector in find("load", find("checked", expressions(formulas.computes)))
    return _k_fits(formulas.contraction, SWIZZLE_BYTES) and not is_index


def _tma_slack(loads: tuple[Scalar, ...], axis: Axis, alignment: int) -> int | None:
    """See `BroadcastVector.tma_slack`."""
    if axis.extent is ONE or any(x.attr.misalignment or find("load", x.args) for x in loads):
        return None
    if any(stride_of(x.args[0], axis.index) is not ONE for x in loads):
        return None
    is_aligned = all(is_multiple(x.args[0] - axis.index + alignment, VECTOR_WORDS) for x in loads)
    return 0 if is_aligned else VECTOR_WORDS


def _paged_vector(loads: tuple[Scalar, ...], axis: Axis, alignment: int) -> TmaView | None:
    view = paged_vector_view(loads[0].attr, loads[0].args[0], axis) if len(loads) == 1 else None
    return view if view and _can_start_at(view, axis, alignment) else None


def _k_fits(contraction: Contraction, most_bytes: int) -> bool:
    k = contraction.k.extent
    return bool(k.is_constant and k.value * contraction.a[0].dtype.itemsize <= most_bytes)
