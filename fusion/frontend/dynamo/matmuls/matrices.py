"""Questions about the matmuls of an ATen graph, and about their operands."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusion.frontend.dynamo.nodes import example, first, operand, traced_value
from fusion.frontend.dynamo.ops.table import aten
from fusion.ir.layout import VECTOR_BYTES

RESHAPES = (aten.view.default, aten._unsafe_view.default)


class Product(NamedTuple):
    """A node that computes `a @ b`, plus any bias, from 16-bit matrices whose rows start at whole vectors."""

    node: Node
    a: Node
    b: Node
    bias: Node | None

    @property
    def k(self) -> int:
        return extent(self.a, 1)


class Matrix(NamedTuple):
    """A matrix as the earliest node that has the same elements in the same memory, or their transpose."""

    source: Node
    is_transposed: bool


def as_product(node: Node) -> Product | None:
    if node.target is aten.mm.default:
        product = Product(node, first(node), operand(node, 1), None)
    elif node.target is aten.addmm.default and not node.kwargs and example(first(node)).dim() == 1:
        product = Product(node, operand(node, 1), operand(node, 2), first(node))
    else:
        return None
    is_narrow = example(node).dtype in (torch.bfloat16, torch.float16)
    is_bias = product.bias is None or are_equal(example(product.bias).shape, example(node).shape[1:])
    return product if is_narrow and is_bias and all(map(_is_aligned, (node, product.a, product.b))) else None


def as_matrix(node: Node) -> Matrix:
    if node.target is aten.t.default or (node.target is aten.permute.default and node.args[1] == [1, 0]):
        source, is_transposed = as_matrix(first(node))
        return Matrix(source, not is_transposed)
    earlier = node
    while earlier.target in RESHAPES:
        if have_one_layout(earlier := first(earlier), node):
            return as_matrix(earlier)
    return Matrix(node, False)


def constant_factor(node: Node) -> float | None:
    """The number by which a node multiplies a tensor, if it is a positive constant."""
    is_product = node.target in (aten.mul.Tensor, aten.mul.Scalar) and isinstance(node.args[0], Node)
    factor: Any = node.args[1] if is_product else None
    return float(factor) if isinstance(factor, int | float) and 0 < factor < torch.inf else None


def extent(node: Node, dim: int) -> int:
    """The size of a dim in the call that was traced, or 0 if it depends on data."""
    return int(traced_value(example(node).shape[dim]) or 0)


def elements(node: Node) -> int:
    return int(traced_value(example(node).numel()) or 0)


def is_column_major(matrix: Node) -> bool:
    return bool(traced_value(example(matrix).stride(1)) != 1)


def have_one_layout(a: Node, b: Node) -> bool:
    x, y = example(a), example(b)
    return x.dtype is y.dtype and are_equal(x.shape, y.shape) and are_equal(x.stride(), y.stride())


def are_equal(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    """Whether two shapes, or two lists of strides, are equal in every call."""
    return len(a) == len(b) and bool(statically_known_true(sym_eq(tuple(a), tuple(b))))


def _is_aligned(matrix: Node) -> bool:
    x = example(matrix)
    strides = sorted(x.stride(), key=lambda stride: traced_value(stride) or 0)
    is_whole = statically_known_true(strides[1] * x.itemsize % VECTOR_BYTES == 0)
    return is_whole and traced_value(strides[0]) == 1 and min(extent(matrix, 0), extent(matrix, 1)) > 1
