"""Rewrites a matmul into a form that the GEMM scheduler can run, or says why it has none.

The tensor cores must take its types, and TMA must be able to load its operands, if need be from copies.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusion.ir import matmuls, primitives
from fusion.ir.graph import topological
from fusion.ir.index import ceil_divide, dot, is_multiple, product, unflatten
from fusion.ir.layout import VECTOR_BYTES, Layouts, as_view
from fusion.ir.movement import Index, view_base
from fusion.ir.scalar import ONE, ZERO, Scalar, constant
from fusion.ir.tensor import ExternMatmul, Gather, GroupedBy, Matmul, Tensor
from fusion.scheduler.device import Device
from fusion.scheduler.formulas import Interface
from fusion.scheduler.gemm.analysis import operand_view
from fusion.scheduler.gemm.config import MMA_M
from fusion.scheduler.gemm.dequantization import quantized_weight
from fusion.scheduler.gemm.operands import is_dequantized, matrix_element, weight_element, weight_in_memory
from fusion.scheduler.inline import replaced
from fusion.scheduler.partition.gemv_form import as_gemv
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, load
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.segment import Rejection
from fusion.scheduler.tma import SWIZZLE_BYTES, TmaView, sliding


def call_as_gemm(
    x: ExternMatmul,
    layouts: Layouts,
    *,
    origin: int | None,
    may_transpose: bool,
    may_copy: bool,
    streams_on: Device | None,
) -> Tensor | Rejection:
    """The result of a call as a `Matmul` with this `origin`, scaled, plus any addend, and rounded.

    It may stream its weight if a device is given to stream on. One that streams or dequantises gets no origin, as it is
    never given back.
    """
    refusal = None
    for a, b in _as_matrices(x):
        whole = matmuls.matmul(a, b)
        if streams_on is None or (found := as_gemv(whole, layouts, streams_on)) is None:
            tiled = as_gemm(whole, layouts, may_transpose=may_transpose, may_copy=may_copy)
            if isinstance(tiled, Rejection):
                refusal = tiled
                continue
            found = tiled if tiled.dequantizes else replace(tiled, origin=origin)
        result = primitives.reshape(found, x.shape)
        alpha, beta = x.scalars or (ONE, ONE)
        result = result * alpha
        if len(x.tensors) % 2 and beta.value:  # With a beta of 0, even NaN in the addend is ignored.
            result = result + _stretched(primitives.cast(x.tensors[-1], found.dtype), x.shape) * beta
        return primitives.cast(result, x.dtype)
    assert refusal is not None
    return refusal


def as_gemm(x: Matmul, layouts: Layouts, *, may_transpose: bool = True, may_copy: bool) -> Matmul | Rejection:
    """The same matmul on operands that TMA can load.

    With `may_transpose`, one may be copied to lie along K. With `may_copy`, so may any that TMA cannot address.
    B stays in its quantised form if it can.
    """
    if (unfit := _unfit_form(x)) is not None:
        return unfit
    if is_dequantized(x.matrices[1]) and unfit_for_dequantizing(x, layouts) is None:
        a = _addressable(x.source, x.rank - 1, layouts, 0, may_copy=True)
        return a if isinstance(a, Rejection) else replace(x, operands=(a, x.matrices[1]), dequantizes=True)
    if len(x.terms) > 1:
        return _with_loadable_terms(x, layouts)
    tile_k = SWIZZLE_BYTES // x.source.dtype.itemsize
    if x.grouping is not None and x.grouping.packed and not _can_stay_packed(x, tile_k, layouts):
        x = matmuls.unpacked(x)
    if is_copied := bool(x.grouping and x.grouping.splits_k_tiles(tile_k)):
        layouts.add(list(topological(x.matrices, layouts)))
        if all(_can_slide(matrix, depth, layouts) for matrix, depth in zip(x.matrices, (1, 0), strict=True)):
            return x
        x = matmuls.with_aligned_groups(x, tile_k, layouts.order)
    matrices = []
    starts = x.grouping.alignment if x.grouping and x.grouping.by is GroupedBy.M else 0, 0
    for matrix, depth, start in zip(x.matrices, (-1, -2), starts, strict=True):
        # Tensor cores transpose only 16-bit operands themselves, and only from aligned starts.
        transposes = may_transpose and bool(matrix.dtype.itemsize != 2 or start)
        found = _addressable(matrix, depth % matrix.rank, layouts, start, may_copy or is_copied or transposes)
        if isinstance(found, Rejection):
            return found
        matrices.append(found)
    return replace(x, operands=(*matrices, *x.operands[2:]))


def unfit_for_dequantizing(x: Matmul, layouts: Layouts) -> Rejection | None:
    """Why a kernel cannot compute B from its codes, given that `is_dequantized` holds for B."""
    a, b = x.matrices
    if len(x.tensors) > 2 or len(x.terms) > 1 or isinstance(view_base(a), Gather) or a.dtype is not b.dtype:
        return Rejection("its matmul has groups, scales, several terms or gathered rows")
    layouts.add(list(topological([b], layouts)))
    batch, k, side = Axis("batch", product(b.shape[:-2])), Axis("k", b.shape[-2]), Axis("side", b.shape[-1])
    interface = Interface()

    def stored(base: Tensor, index: Index, guard: Scalar) -> Scalar:
        return load(interface.buffer("in", base, layouts[base]), dot(index, layouts[base].strides), guard)

    index = *unflatten(batch.index, b.shape[:-2]), k.index, side.index
    value = weight_element(b, index, weight_in_memory(b, dequantizes=True), stored, interface.argument)
    found = quantized_weight(value, side, k, batch)
    return found if isinstance(found, Rejection) else None


def _with_loadable_terms(x: Matmul, layouts: Layouts) -> Matmul | Rejection:
    """The terms of a sum of products pass through the same stages, so they must be contiguous along the same dims."""
    sides = []
    for matrices, depth in zip(zip(*x.terms, strict=True), (x.rank - 1, x.rank - 2), strict=True):
        parts = []
        for matrix in matrices:
            stored = _copied_along(matrix, depth) if isinstance(view_base(matrix), Gather) else matrix
            if isinstance(found := _addressable(stored, depth, layouts, 0, may_copy=False), Rejection):
                return found
            parts.append(found)
        views = (_operand_view(each, depth, layouts, 0) for each in parts)
        if len({view.inner.name for view in views if isinstance(view, TmaView)}) > 1:
            return Rejection("the terms of its sum of products lie differently in memory")
        sides.append(primitives.cat(parts, depth))
    return replace(x, operands=tuple(sides))


def _unfit_form(x: Matmul) -> Rejection | None:
    if any(ZERO in each.shape for each in x.matrices):
        return Rejection("it is empty")
    if x.block is not None and (x.source.dtype.itemsize > 1 or (x.block not in (32, 64) and x.block % SWIZZLE_BYTES)):
        return Rejection("kernels scale only FP8 operands, in blocks of 32, 64 or a multiple of 128")
    if x.grouping is not None and x.grouping.by is GroupedBy.ROW_IDS and x.grouping.alignment % MMA_M:
        return Rejection(f"rows that name their groups must come in runs of a multiple of {MMA_M}")
    return None


def _can_stay_packed(x: Matmul, tile_k: int, layouts: Layouts) -> bool:
    """Whether each group's matrices are whole k-tiles, and lie in memory in the order that they are read."""
    (a, b), depth = x.matrices, x.source.shape[1]
    assert x.grouping is not None
    layouts.add(list(topological(x.matrices, layouts)))
    views = (as_view(each, view_base(each), layouts[view_base(each)]) for each in (a, b))
    are_dense = [view and view[0] for view in views] == [(depth, ONE), (ONE, depth)]
    return are_dense and x.grouping.alignment % tile_k == 0 and is_multiple(depth, tile_k)


def _addressable(x: Tensor, depth: int, layouts: Layouts, start: int, may_copy: bool) -> Tensor | Rejection:
    """The operand in a form that TMA can load. One that is not a view may always be copied, as ATen would do too."""
    layouts.add(list(topological([x], layouts)))
    refusal = _unfit_operand(x, depth, layouts, start)
    base = view_base(x)
    is_view = not isinstance(base, Gather) and as_view(x, base, layouts[base]) is not None
    if refusal is not None and (may_copy or not is_view):
        x = _copied_along(x, depth)
        layouts.add(list(topological([x], layouts)))
        refusal = _unfit_operand(x, depth, layouts, start)
    return refusal or x


def _copied_along(x: Tensor, depth: int) -> Tensor:
    """A view of a copy that is contiguous along K, with room for its rows to start at whole vectors."""
    vector, zeros = VECTOR_BYTES // x.dtype.itemsize, [ZERO] * x.rank
    room = ceil_divide(x.shape[depth], vector) * vector - x.shape[depth]
    padded = primitives.pad(x, zeros, replaced(tuple(zeros), depth, room), constant(0, x.dtype))
    order = [*(dim for dim in range(x.rank) if dim != depth), depth]
    return primitives.narrow(primitives.copy(padded, order, boundary=True), zeros, x.shape)


def _unfit_operand(x: Tensor, depth: int, layouts: Layouts, start: int) -> Rejection | None:
    """Why TMA cannot load the operand where it lies. `depth` is its K dim, and `start` divides its first row."""
    view = _operand_view(x, depth, layouts, start)
    return view if isinstance(view, Rejection) else None


def _can_slide(x: Tensor, depth: int, layouts: Layouts) -> bool:
    """Whether the operand's k-tiles can be loaded from any position along K, as they can if K is not contiguous."""
    view = _operand_view(x, depth, layouts, 0)
    if isinstance(view, Rejection):
        return False
    outer = view.gathered.axis if view.gathered else view.outer
    return outer.name == "k" and isinstance(sliding(view, outer), TmaView)


def _operand_view(x: Tensor, depth: int, layouts: Layouts, start: int) -> TmaView | Rejection:
    is_left = depth == x.rank - 1
    batch, k = Axis("batch", product(x.shape[:-2])), Axis("k", x.shape[depth])
    side = Axis("side", x.shape[-2 if is_left else -1])
    plane = (side, k) if is_left else (k, side)

    def stored(base: Tensor, index: Index) -> Scalar:
        layout = layouts[base]
        return load(Buffer("", base.dtype, GLOBAL, ONE, layout.misalignment), dot(index, layout.strides))

    element = matrix_element(x, (*unflatten(batch.index, x.shape[:-2]), *(axis.index for axis in plane)), stored)
    return operand_view(element, side, k, batch, start)


def _as_matrices(x: ExternMatmul) -> Iterator[tuple[Tensor, Tensor]]:
    """Ways to give the operands of `torch.matmul` or `F.linear` one batch shape, best first."""
    if x.op == "matmul_sum":
        yield matmuls.sum_of_products(list(zip(x.tensors[::2], x.tensors[1::2], strict=False))).matrices
        return
    a, b = x.tensors[:2]
    a = primitives.reshape(a, (ONE, *a.shape)) if a.rank == 1 else a
    b = (
        primitives.reshape(b, (*b.shape, ONE))
        if b.rank == 1
        else primitives.permute(b, (1, 0))
        if x.op == "linear"
        else b
    )
    if b.rank == 2 < a.rank:
        yield primitives.reshape(a, (product(a.shape[:-1]), a.shape[-1])), b
    batch = x.shape[: max(a.rank, b.rank) - 2]
    yield _stretched(a, (*batch, *a.shape[-2:])), _stretched(b, (*batch, *b.shape[-2:]))


def _stretched(x: Tensor, shape: tuple[Scalar, ...]) -> Tensor:
    return x if x.shape == shape else primitives.broadcast(x, shape, range(len(shape) - x.rank, len(shape)))
