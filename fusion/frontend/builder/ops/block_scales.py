"""Converts the block scales that builder programs give for a matmul's operands to one scale for each row and K block.

Operands here are `[..., rows, K]`, so the right operand of a matmul comes transposed.
"""

from __future__ import annotations

from fusion.frontend.builder.recording import require
from fusion.ir import DataType, Scalar, Tensor
from fusion.ir.arithmetic import apply
from fusion.ir.formats.scale_layouts import TILE, is_cropped_buffer, unswizzle
from fusion.ir.functions import trunc_div
from fusion.ir.index import ceil_divide
from fusion.ir.primitives import broadcast, cast, gather, iota, narrow, reshape
from fusion.ir.reshaping import repeat_interleave
from fusion.ir.scalar import FALSE, ONE, TRUE, ZERO, as_index
from fusion.ir.scaled_mm import BLOCK


def has_a_scale_a_row(scales: Tensor, x: Tensor) -> Scalar:
    """The test that `scales` has a row for each row of `x`, and not for each block of rows."""
    return FALSE if scales.shape[0] is ONE and x.shape[0] is not ONE else apply("eq", scales.shape[0], x.shape[0])


def for_each_row(name: str, scales: Tensor, x: Tensor, is_by_row: Scalar) -> Tensor:
    """One Float scale for each row and K block, from scales that each cover one row or `BLOCK` rows.

    `is_by_row` says which, and may be known only at run time.
    """
    (rows, k), (count, blocks) = x.shape, scales.shape
    wanted = ceil_divide(k, BLOCK)
    message = f"{name} has size {{0}} along K, but K = {{1}} has {{2}} blocks of {BLOCK}"
    require(apply("eq", blocks, wanted), f"{message}; scales for all of K are declared with size 1", blocks, k, wanted)
    fits = apply("eq", count, apply("where", is_by_row, rows, ceil_divide(rows, BLOCK)))
    choices = "one for each" if is_by_row is TRUE else f"one for each, or for each {BLOCK}"
    require(fits, f"{name} has {{0}} scales for {{1}} rows or columns, but needs {choices}", count, rows)
    if is_by_row.is_constant:
        return reshape(scales, (rows, wanted)) if is_by_row is TRUE else repeat_interleave(scales, 0, BLOCK, rows)
    side = apply("where", is_by_row, ONE, as_index(BLOCK))
    return gather(scales, broadcast(trunc_div(iota(rows), side), (rows, blocks), [0]), 0)


def unswizzled(name: str, scales: Tensor, k: Scalar, block: int, rows: Scalar | None = None) -> Tensor:
    """Reads swizzled scales as Float `[..., rows, K / block]`. By default, `rows` includes the padding."""
    stored = scales.source if is_cropped_buffer(scales) else scales
    *groups, height, width = stored.shape
    columns, rows = ceil_divide(k, block), height if rows is None else rows
    down, across = ceil_divide(rows, TILE[0]), ceil_divide(columns, TILE[1])
    padded = (down * TILE[0], across * TILE[1])
    fits = apply("logical_and", apply("eq", height, padded[0]), apply("eq", width, padded[1]))
    require(fits, f"{name} is {{0}} x {{1}}, but swizzled scales are padded to {{2}} x {{3}}", height, width, *padded)
    matrix = unswizzle(reshape(stored, (*groups, down, across, *map(as_index, (32, 4, 4)))))
    return cast(narrow(matrix, [ZERO] * matrix.rank, (*groups, rows, columns)), DataType.Float)


def dequantized(x: Tensor, scales: Tensor, block: int) -> Tensor:
    """FP4 values times their scales, in BF16. That is exact, as the two have six significant bits between them."""
    return cast(cast(x, DataType.Float) * repeat_interleave(scales, x.rank - 1, block, x.shape[-1]), DataType.BFloat16)
