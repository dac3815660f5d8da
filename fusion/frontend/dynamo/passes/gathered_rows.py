"""Lets grouped matmuls gather the rows of an operand as they load them, as experts do with their tokens.

The gathered copy is then neither written nor saved for the backward pass. It has a row for each of a token's experts,
so it is several times as large as the tokens.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusion.frontend.dynamo.nodes import example, first, insert_call, operand, traced_value
from fusion.frontend.dynamo.ops.table import aten
from fusion.ir.layout import VECTOR_BYTES

MOST_COLUMNS = 512
"""Each tile of a result gathers its rows anew, a little slower than TMA loads them. A copy is made once, so it is
faster if the matmuls that read it have more columns than this in all."""


@torch.library.custom_op("fusion::gathered_grouped_mm", mutates_args=())
def gathered_grouped_mm(
    a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor, a_rows: torch.Tensor | None, b_rows: torch.Tensor | None
) -> torch.Tensor:
    """`_grouped_mm`, on operands that are first gathered along the dim that the groups cut. Position -1 gives zeros."""

    def gathered(x: torch.Tensor, rows: torch.Tensor | None) -> torch.Tensor:
        return x if rows is None else x[rows].masked_fill(rows[:, None] < 0, 0)

    left = gathered(a, a_rows) if b.dim() == 3 else gathered(a.T, a_rows).T
    return torch._grouped_mm(left, gathered(b, b_rows), offs)


@gathered_grouped_mm.register_fake
def _(
    a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor, a_rows: torch.Tensor | None, b_rows: torch.Tensor | None
) -> torch.Tensor:
    leading = (offs.shape[0], a.shape[0]) if b.dim() == 2 else (a if a_rows is None else a_rows).shape[:1]
    return a.new_empty((*leading, b.shape[-1]))


GATHERED_GROUPED_MM = torch.ops.fusion.gathered_grouped_mm.default
_MATMULS = (aten._grouped_mm.default, GATHERED_GROUPED_MM)


class _Use(NamedTuple):
    """A grouped matmul whose groups cut the gathered rows of its left (0) or right (1) operand."""

    matmul: Node
    side: int

    @property
    def is_transposed(self) -> bool:
        return self.side == 0 and bool(example(operand(self.matmul, 1)).dim() == 2)

    @property
    def columns(self) -> int:
        """How many of the result's elements each gathered element is multiplied into."""
        return int(traced_value(example(self.matmul).shape[-2 if self.side else -1]) or 0)


def gather_while_loading(graph: Graph) -> None:
    for gather in filter(_gathers_rows, list(graph.nodes)):
        chain = [gather]
        while len(chain[-1].users) == 1 and _keeps_rows(user := next(iter(chain[-1].users)), chain[-1]):
            chain.append(user)
        uses = list(_uses(chain[-1], is_transposed=False))
        matmuls = [use for use in uses if use is not None]
        if matmuls and matmuls == uses and sum(use.columns for use in matmuls) <= MOST_COLUMNS:
            source, positions = _as_table(chain)
            for use in matmuls:
                _read_through(use, source, positions)
            _erase_with_users(gather)


def _gathers_rows(node: Node) -> bool:
    """Whether the node takes whole rows of a matrix, and those are whole vectors."""
    if node.target in (aten.index.Tensor, aten._unsafe_index.Tensor):
        indices: Any = node.args[1]
        index = indices[0] if len(indices) == 1 else None
    else:
        index = node.args[2] if node.target is aten.index_select.default and node.args[1] == 0 else None
    if not isinstance(index, Node):
        return False
    source, at = example(first(node)), example(index)
    is_plain = (source.dim(), at.dim(), at.device) == (2, 1, source.device) and at.dtype in (torch.int32, torch.int64)
    has_vectors = is_plain and statically_known_true(source.shape[1] * source.itemsize % VECTOR_BYTES == 0)
    return bool(has_vectors and source.is_contiguous() and statically_known_true(source.shape[0] > 0))


def _keeps_rows(node: Node, rows: Node) -> bool:
    """Whether the node only zeroes some of the rows, converts them, multiplies them by 1 or adds them to zeros."""
    if node.target is aten.mul.Tensor:
        return repr(node.args[1]) == "1" and _is_like(node, rows)
    if node.target is aten.add.Tensor:
        is_idle = node.args[1] is rows and not node.kwargs and first(node).target is aten.new_zeros.default
        return is_idle and example(node).dtype == example(rows).dtype and _is_like(node, rows)
    if node.target is aten._to_copy.default:
        return example(node).device == example(rows).device and _is_like(node, rows)
    if node.target is not aten.masked_fill.Scalar or first(node) is not rows or repr(node.args[2]) not in ("0", "0.0"):
        return False
    mask = example(operand(node, 1))
    return mask.dim() == 2 and statically_known_true(mask.shape[1] == 1)


def _is_like(node: Node, rows: Node) -> bool:
    value, shape = example(node), example(rows).shape
    return bool(value.dim() == 2 and value.is_contiguous() and statically_known_true(sym_eq(value.shape, shape)))


def _uses(rows: Node, *, is_transposed: bool) -> Iterator[_Use | None]:
    """The matmuls that read the rows, and None for any other use."""
    for user in rows.users:
        if (flips := _flips(user)) is not None:
            yield from _uses(user, is_transposed=is_transposed != flips)
        elif user.target in _MATMULS and _has_groups_of_rows(user) and (user.args[0] is rows) != (user.args[1] is rows):
            use = _Use(user, int(user.args[1] is rows))
            yield use if use.is_transposed == is_transposed else None
        else:
            yield None


def _flips(view: Node) -> bool | None:
    """Whether a view of a matrix is its transpose or the same matrix. It is None for any other node."""
    if view.target in (aten.alias.default, aten.detach.default, aten.t.default):
        return view.target is aten.t.default
    if view.target is aten.transpose.int:
        dims: Any = view.args[1:]
        return bool((dims[0] - dims[1]) % 2)
    return None


def _has_groups_of_rows(matmul: Node) -> bool:
    offs, *rest = (*matmul.args[2:], *matmul.kwargs.values(), None)
    is_plain = matmul.target is GATHERED_GROUPED_MM or all(each is None for each in rest)
    has_groups = isinstance(offs, Node) and example(first(matmul)).dim() == 2
    same_k = statically_known_true(example(first(matmul)).shape[-1] == example(operand(matmul, 1)).shape[-2])
    return is_plain and has_groups and same_k and bool(example(matmul).is_contiguous())


def _as_table(chain: list[Node]) -> tuple[Node, Node]:
    """A matrix, and for each row that the chain gives, the row of that matrix or -1."""
    gather, last = chain[0], chain[-1]
    source, count = first(gather), example(first(gather)).shape[0]
    count = count if isinstance(count, int) else insert_call(last, aten.sym_size.int, source, 0)
    numbers = insert_call(last, aten.arange.default, count, dtype=torch.int32, device=example(source).device)
    if (repeated := _repeated_rows(source)) is not None:
        source, numbers = repeated[0], insert_call(last, aten.floor_divide.default, numbers, repeated[1])
    # Gathering the rows' numbers checks and wraps the indices as the program's gather does.
    positions = insert_call(last, gather.target, numbers, *gather.args[1:])
    for step in chain[1:]:
        if step.target is aten._to_copy.default:
            source = insert_call(last, step.target, source, **step.kwargs)
        elif step.target is aten.masked_fill.Scalar:
            by_row = insert_call(last, aten.squeeze.dim, operand(step, 1), 1)
            positions = insert_call(last, step.target, positions, by_row, -1)
    return source, positions


def _repeated_rows(x: Node) -> tuple[Node, int] | None:
    """The matrix whose every row `x` holds several times in a row, and how often, as a sum's gradient does."""
    steps = [x]
    for target in (aten._unsafe_view.default, aten.clone.default, aten.expand.default, aten.unsqueeze.default):
        if steps[-1].target is not target:
            return None
        steps.append(first(steps[-1]))
    flat, _, expanded, unsqueezed, matrix = map(example, steps)
    if (matrix.dim(), expanded.dim()) != (2, 3) or not matrix.is_contiguous():
        return None
    tokens, repeats, columns = expanded.shape
    has_whole_rows = sym_eq((*unsqueezed.shape, flat.shape[1]), (tokens, 1, columns, columns))
    return (steps[-1], repeats) if isinstance(repeats, int) and statically_known_true(has_whole_rows) else None


def _read_through(use: _Use, source: Node, positions: Node) -> None:
    matmul = use.matmul
    arguments = [*matmul.args, *matmul.kwargs.values(), None, None][:5]
    arguments[use.side] = insert_call(matmul, aten.t.default, source) if use.is_transposed else source
    arguments[3 + use.side] = positions
    matmul.target, matmul.args, matmul.kwargs = GATHERED_GROUPED_MM, tuple(arguments), {}


def _erase_with_users(node: Node) -> None:
    for user in list(node.users):
        _erase_with_users(user)
    node.graph.erase_node(node)
