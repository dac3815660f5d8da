"""`a @ b.T` as IR, for operands that may be quantised and may be grouped."""

from __future__ import annotations

from fusion.ir import Tensor
from fusion.ir.matmuls import Groups, Scales, matmul
from fusion.ir.reshaping import repeat_interleave, transposed
from fusion.nn.schemes import Encoded, for_elements
from fusion.nn.splits import Splits

Operand = Tensor | Encoded


def matmul_by_m(a: Operand, b: Operand, splits: Splits | None) -> Tensor:
    """`a @ b.T` in FP32. With `splits`, each group of `a`'s rows takes its own matrix of the stack `b`."""
    return _apply_factors(_matmul(a, b, splits.by_m if splits else None), a, b, splits)


def matmul_by_k(a: Operand, b: Operand, splits: Splits | None) -> Tensor:
    """`a @ b.T` in FP32. With `splits`, each group sums over its own part of K, and the result is a stack.

    A columnwise encoding pads the groups, so its own splits replace those that are given.
    """
    splits = a.splits if isinstance(a, Encoded) else splits
    return _apply_factors(_matmul(a, b, splits.by_k if splits else None), a, b, None)


def _matmul(a: Operand, b: Operand, groups: Groups | None) -> Tensor:
    (left, left_scales), (right, right_scales) = map(_matrix_and_scales, (a, b))
    scales = None
    if left_scales is not None and right_scales is not None and isinstance(a, Encoded):
        scales = Scales(left_scales, transposed(right_scales), a.scheme.block_k)
    return matmul(left, transposed(right), scales, groups)


def _matrix_and_scales(x: Operand) -> tuple[Tensor, Tensor | None]:
    """What the tensor cores read, and any block scales, with a row of scales for each row of the matrix."""
    if isinstance(x, Tensor):
        return x, None
    matrix, scales = x.operand()
    if scales is not None and x.scheme.block_rows > 1:
        scales = repeat_interleave(scales, scales.rank - 2, x.scheme.block_rows, matrix.shape[-2])
    return matrix, scales


def _apply_factors(result: Tensor, a: Operand, b: Operand, splits: Splits | None) -> Tensor:
    """Multiplies a matmul's result by the per-tensor or per-group factors of its operands."""
    for x in (a, b):
        if isinstance(x, Encoded) and x.factor is not None:
            result = result * for_elements(x.factor, result.shape, splits)
    return result
