"""Finds the RMS norms of an ATen graph that take one matmul's result, and that only other matmuls read."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.fx import Node

from fusion.frontend.dynamo.matmuls.editor import cone, is_within_reach, may_move
from fusion.frontend.dynamo.matmuls.matrices import RESHAPES, Product, are_equal, as_product, elements
from fusion.frontend.dynamo.nodes import example, first, is_plain_matmul
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.passes.pinning import is_pinned
from fusion.scheduler.gemm.formulate import BLOCK_WIDTHS

_WIDE_RANGE = (torch.bfloat16, torch.float32)
"""The types with FP32's exponents. FP16 could not hold what has not been normalised."""
_ROW_OPS = (aten.add, aten.mul, aten.div, aten.pow, aten.sqrt, aten.rsqrt, aten.reciprocal)


class Norm(NamedTuple):
    total: Node
    """The mean or the sum of each row's squares."""
    factor: Node
    """The number for each row that comes from `total`."""
    scaling: Node
    """The node that multiplies or divides the rows by `factor`."""
    scaled: Node
    """The norm's input."""
    weights: list[Node | float]
    """The further factors of the result."""
    producer: Node
    readers: list[Product]


def as_norm(total: Node) -> Norm | None:
    """The norm whose statistic is `total`, if it lies between matmuls and no decision depends on it."""
    if (x := _squared_rows(total)) is None:
        return None
    factor = total
    while (step := _only_user(factor)) is not None and _is_row_op(step):
        factor = step
    if (scaling := _only_user(factor)) is None or (scaled := _other_factor(scaling, factor)) is None:
        return None
    if not isinstance(scaled, Node) or _uncast(scaled) is not _uncast(x) or not _keeps_layout(scaling, scaled):
        return None
    result, weights = scaling, []
    while (step := _only_user(result)) is not None and _keeps_layout(step, result):
        if step.target is aten.mul.Tensor and (weight := _other_factor(step, result)) is not None:
            weights.append(weight)
        elif step.target is not aten._to_copy.default:
            break
        result = step
    producer, readers = total, _readers(result)
    while may_move(producer):
        producer = producer.prev
    if not (readers and _is_computed_from(x, producer) and is_within_reach(producer, readers[-1].node)):
        return None
    changed = total, scaling, result, *(each.node for each in readers)
    return None if any(map(is_pinned, changed)) else Norm(total, factor, scaling, scaled, weights, producer, readers)


def _squared_rows(total: Node) -> Node | None:
    """The tensor whose squares `total` sums or averages in FP32, along a last dim that has whole blocks."""
    if total.target not in (aten.mean.dim, aten.sum.dim_IntList) or total.kwargs or len(total.args) != 3:
        return None
    squares, x = first(total), example(first(total))
    if x.dtype is not torch.float32 or x.dim() < 2 or total.args[1:] not in (([-1], True), ([x.dim() - 1], True)):
        return None
    is_square = (squares.target, squares.args[1:]) in (
        (aten.pow.Tensor_Scalar, (2,)),
        (aten.mul.Tensor, squares.args[:1]),
    )
    has_blocks = isinstance(width := x.size(-1), int) and width % BLOCK_WIDTHS[0] == 0
    return first(squares) if is_square and has_blocks else None


def _readers(result: Node) -> list[Product]:
    """The BF16 matmuls that take the rows of `result` as their A, in order, or none if anything else reads it."""
    views = cone([result], lambda x: (user for user in x.users if user.target in RESHAPES))
    users = sorted({user for view in views for user in view.users}.difference(views))
    readers = [each for each in map(as_product, users) if each and each.b not in views and each.bias not in views]
    have_rows = all(are_equal(example(each.a).shape[1:], example(result).shape[-1:]) for each in readers)
    return readers if len(readers) == len(users) and have_rows and example(result).dtype is torch.bfloat16 else []


def _is_computed_from(x: Node, producer: Node) -> bool:
    """Whether `producer` is a matmul that `x` depends on, with as many elements."""
    behind = cone([x], lambda node: (each for each in node.all_input_nodes if each >= producer))
    return is_plain_matmul(producer) and producer in behind and elements(producer) == elements(x)


def _is_row_op(node: Node) -> bool:
    """Whether the node is arithmetic on one tensor and numbers. Under dynamic shapes, `eps` is a 0-d tensor."""
    is_arithmetic = getattr(node.target, "overloadpacket", None) in _ROW_OPS
    return is_arithmetic and sum(getattr(example(x), "ndim", 0) > 0 for x in node.all_input_nodes) == 1


def _other_factor(node: Node, known: Node) -> Node | float | None:
    """What the node multiplies by `known`, or divides by it."""
    if node.target not in (aten.mul.Tensor, aten.div.Tensor) or len(set(node.args)) < 2:
        return None
    if node.target is aten.div.Tensor and first(node) is known:
        return None
    other = node.args[node.args[0] is known]
    if isinstance(other, Node):
        return other if getattr(example(other), "dtype", None) in _WIDE_RANGE else None
    return other if isinstance(other, int | float) else None


def _keeps_layout(node: Node, source: Node) -> bool:
    """Whether the node's result is like its source, but for a change between BF16 and FP32."""
    x, y = example(node), example(source)
    if not isinstance(x, torch.Tensor) or x.dtype not in _WIDE_RANGE or x.device != y.device:
        return False
    return are_equal(x.shape, y.shape) and are_equal(x.stride(), y.stride())


def _uncast(x: Node) -> Node:
    return _uncast(first(x)) if x.target is aten._to_copy.default and example(x).dtype is torch.float32 else x


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None
