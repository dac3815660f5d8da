"""Turns a scatter of rows by a permutation into a gather by its inverse, which needs no zeros and no atomics.

A mixture of experts sorts the `k` slots of each token by expert, and gathers the tokens as `x[order // k]`. The
gradient of that gather is a scatter that adds. Each token gets exactly `k` rows, and the inverse of `order` says which.
So the scatter is a sum over a gather: it has a fixed order, and fuses into the kernel that reads it.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusion.backends.torch_internals import named_arguments
from fusion.frontend.dynamo.nodes import example, first, insert_call
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.passes.narrow_sorts import SORTS

_ADDING = (aten.index_add.default, aten.scatter_add.default)
_WRITING = (aten.index_copy.default, aten.scatter.src)
_VIEWS = (aten.view, aten._unsafe_view, aten.unsqueeze, aten.expand, aten.alias, aten.detach)
_KEEP_ROWS = tuple(op.default for op in (*_VIEWS, aten.clone, aten._to_copy))
_INDEX_TYPES = (torch.int32, torch.int64)


class _RowScatter(NamedTuple):
    """Writes or adds row `i` of `rows` to row `positions[i]` of `target`."""

    target: Node
    positions: Node
    rows: Node
    adds: bool


def gather_by_inverses(graph: Graph) -> None:
    inverses: dict[Node, Node | None] = {}  # The permutations so far, each with its inverse once that is computed.
    for node in list(graph.nodes):
        if _sorts_vector(node):
            inverses[node] = None
            sort: Any = first(node)
            is_rising = not named_arguments(sort.target, sort.args, sort.kwargs).get("descending")
            if is_rising and (keys := _vector_behind(first(sort))) in inverses:
                inverses[node], inverses[keys] = keys, inverses[keys] or node
        elif node.target is aten.index.Tensor and (positions := _only_index(node)) is not None:
            order, repeats = _as_quotient(positions)
            if order in inverses and _same(_length(first(node)) * repeats, _length(order)):
                node.target = aten._unsafe_index.Tensor  # A check would make the loads wait for each other.
        elif (scatter := _as_row_scatter(node)) is not None:
            order, repeats = _as_quotient(scatter.positions)
            if order not in inverses or not _same(_length(scatter.target) * repeats, _length(order)):
                continue
            if repeats == 1 and not scatter.adds and _counts_up(scatter.rows):
                inverses[node], inverses[order] = order, inverses[order] or node
            elif repeats == 1 or scatter.adds:
                inverse = inverses[order] = inverses[order] or _invert(order, node)
                node.replace_all_uses_with(_as_gather(node, scatter, inverse, repeats))
                graph.erase_node(node)


def _sorts_vector(node: Node) -> bool:
    """Whether the node holds the positions that sort a vector."""
    is_order = node.target is operator.getitem and first(node).target in SORTS and node.args[1] == 1
    return bool(is_order and example(node).dim() == 1)


def _counts_up(node: Node) -> bool:
    return _holds_positions(node) and example(node).dim() == 1 and _vector_behind(node).target is aten.arange.default


def _as_row_scatter(node: Node) -> _RowScatter | None:
    arguments: tuple[Any, ...] = node.args
    if node.target is aten.index_put.default and (index := _only_index(node)) is not None:
        found = _RowScatter(arguments[0], index, arguments[2], any((*arguments[3:], *node.kwargs.values())))
    elif node.target in (*_ADDING, *_WRITING) and arguments[1] == 0 and not node.kwargs:
        found = _RowScatter(arguments[0], arguments[2], arguments[3], node.target in _ADDING)
    else:
        return None
    result, positions, rows = map(example, (node, found.positions, found.rows))
    if not (result.dim() and positions.dim()) or (found.adds and not result.is_floating_point()):
        return None
    shape = (positions.shape[0], *result.shape[1:])
    moves_rows = _same(tuple(rows.shape), shape) and _same(tuple(positions.shape), shape[: positions.dim()])
    is_plain = rows.dtype == result.dtype and rows.device == positions.device
    return found if moves_rows and is_plain and rows.is_contiguous() and result.is_contiguous() else None


def _only_index(node: Node) -> Node | None:
    """The index of an `index` or an `index_put`, if that is one vector along the first dim."""
    indices: Any = node.args[1]
    return indices[0] if len(indices) == 1 and example(indices[0]).dim() == 1 else None


def _as_quotient(positions: Node) -> tuple[Node, int]:
    """The vector and the constant whose quotient is each row's position."""
    node = _vector_behind(positions)
    divides = node.target in (aten.floor_divide.default, aten.div.Tensor_mode) and _holds_positions(node)
    if divides and isinstance(divisor := node.args[1], int) and divisor > 0:
        return _vector_behind(first(node)), divisor
    return node, 1


def _vector_behind(node: Node) -> Node:
    """Looks through copies, casts and the views that only repeat each row's position along further dims."""
    while node.target in _KEEP_ROWS and _holds_positions(node):
        source = first(node)
        is_alike = _holds_positions(source) and example(source).device == example(node).device
        adds_leading_dims = node.target is aten.expand.default and example(node).dim() > example(source).dim()
        if adds_leading_dims or not (is_alike and _same(_length(source), _length(node))):
            break
        node = source
    return node


def _invert(order: Node, user: Node) -> Node:
    given = example(order)
    count = given.shape[0] if isinstance(given.shape[0], int) else insert_call(user, aten.sym_size.int, order, 0)
    numbers = insert_call(user, aten.arange.default, count, device=given.device)
    return insert_call(user, aten.index_put.default, numbers, [order], numbers)


def _as_gather(node: Node, scatter: _RowScatter, inverse: Node, repeats: int) -> Node:
    if repeats == 1:
        rows = insert_call(node, aten._unsafe_index.Tensor, scatter.rows, [inverse])
        return insert_call(node, aten.add.Tensor, scatter.target, rows) if scatter.adds else rows
    dtype = example(node).dtype
    slots = insert_call(node, aten.view.default, inverse, [-1, repeats])
    rows = insert_call(node, aten._unsafe_index.Tensor, scatter.rows, [slots])
    total = insert_call(node, aten.sum.dim_IntList, rows, [1], dtype=torch.promote_types(dtype, torch.float32))
    total = insert_call(node, aten.add.Tensor, scatter.target, total)
    return insert_call(node, aten._to_copy.default, total, dtype=dtype)


def _holds_positions(node: Node) -> bool:
    value = example(node)
    return value.dtype in _INDEX_TYPES and value.dim() > 0


def _length(node: Node) -> Any:
    return example(node).shape[0]


def _same(first: Any, second: Any) -> bool:
    return bool(statically_known_true(sym_eq(first, second)))
