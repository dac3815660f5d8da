"""`a @ b.T` as IR, for operands that are quantised or not, and grouped or not."""

from __future__ import annotations

from fusion.ir import Tensor
from fusion.ir.formats.bitwise import op
from fusion.ir.matmuls import Groups, Scales, matmul, spread
from fusion.ir.scaled_mm import transposed
from fusion.nn.schemes import Encoded, for_elements
from fusion.nn.splits import Spans

Operand = Tensor | Encoded


def by_rows(a: Operand, b: Operand, spans: Spans | None) -> Tensor:
    """Each group of `a`'s rows has a matrix of the stack `b`."""
    return _scaled(_product(a, b, spans.along_rows if spans else None), a, b, spans)


def by_depth(a: Operand, b: Operand, spans: Spans | None) -> Tensor:
    """Each group sums over its span, into a matrix of a stack. An encoding of columns has moved the spans."""
    spans = a.spans if isinstance(a, Encoded) else spans
    return _scaled(_product(a, b, spans.along_depth if spans else None), a, b, None)


def _product(a: Operand, b: Operand, groups: Groups | None) -> Tensor:
    (left, left_scales), (right, right_scales) = map(_matrix_and_scales, (a, b))
    scales = None
    if left_scales and right_scales and isinstance(a, Encoded):
        scales = Scales(left_scales, transposed(right_scales), a.scheme.depth)
    return matmul(left, transposed(right), scales, groups)


def _matrix_and_scales(x: Operand) -> tuple[Tensor, Tensor | None]:
    if isinstance(x, Tensor):
        return x, None
    matrix, scales = x.operand()
    if scales is not None and x.scheme.height > 1:
        scales = spread(scales, scales.rank - 2, x.scheme.height, matrix.shape[-2])
    return matrix, scales


def _scaled(product: Tensor, a: Operand, b: Operand, spans: Spans | None) -> Tensor:
    for x in (a, b):
        if isinstance(x, Encoded) and x.factor is not None:
            product = op("mul", product, for_elements(x.factor, product.shape, spans))
    return product
