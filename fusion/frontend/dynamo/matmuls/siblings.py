"""Joins skinny matmuls that share their large operand, so that it is read once.

LoRA's `x @ A` for Q, K and V becomes one matmul with the three As side by side, and so do the gradients of those As.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch.fx import Node

from fusion.frontend.dynamo.matmuls.editor import Editor, cone, is_within_reach, may_move
from fusion.frontend.dynamo.matmuls.matrices import (
    RESHAPES,
    Matrix,
    Product,
    as_matrix,
    elements,
    extent,
    is_column_major,
)
from fusion.frontend.dynamo.nodes import example, is_plain_matmul, is_view
from fusion.frontend.dynamo.ops.table import aten

MOST_JOINED = 256
"""Up to this many rows or columns of the result, a matmul's time is mostly that of reading its other operand."""
LEAST_SAVING = 4
"""The shared operand must be this many times larger than each operand that is copied, and than each result."""


def join_siblings(editor: Editor) -> None:
    for dim in (1, 0):
        sharing: dict[Matrix, list[Product]] = defaultdict(list)
        for product in editor.products():
            shared, own = (product.a, product.b) if dim else (product.b, product.a)
            is_static = isinstance(example(own).shape[dim], int) and extent(own, dim) % 8 == 0
            least = max(LEAST_SAVING * elements(own), LEAST_SAVING * elements(product.node), editor.least_elements)
            if product.bias is None and is_static and elements(shared) >= least:
                sharing[as_matrix(shared)].append(product)
        for products in sharing.values():
            for siblings in _runs([each.node for each in products], dim):
                if len(siblings) > 1 and (place := _meeting_place(siblings)) is not None:
                    _join(editor, siblings, dim, place)


def _runs(nodes: Sequence[Node], dim: int) -> Iterator[list[Node]]:
    """Splits the matmuls that share an operand into sets that are near each other, and skinny even together."""
    run: list[Node] = []
    for node in sorted(nodes):
        if run and (sum(extent(x, dim) for x in (*run, node)) > MOST_JOINED or not is_within_reach(run[0], node)):
            yield run
            run = []
        run.append(node)
    yield run


def _meeting_place(siblings: Sequence[Node]) -> Node | None:
    """The first sibling if all operands can move ahead of it, or else the last if all users can move behind it."""
    first, last = siblings[0], siblings[-1]
    operands = (x for node in siblings for x in node.all_input_nodes if x >= first)
    needed = cone(operands, lambda node: (x for x in node.all_input_nodes if x >= first))
    if all(map(may_move, needed)):
        for node in needed:
            first.prepend(node)
        return first
    users = (x for node in siblings for x in node.users if x <= last)
    waiting = cone(users, lambda node: (x for x in node.users if x <= last))
    if all(map(may_move, waiting)):
        for node in reversed(waiting):
            last.append(node)
        return last
    return None


def _join(editor: Editor, siblings: Sequence[Node], dim: int, place: Node) -> None:
    """`dim` is the dim of the results along which they are joined, and the position of their own operands."""
    operands, parts = list(place.all_input_nodes), [node.all_input_nodes[dim] for node in siblings]
    start, pieces = 0, {}
    with editor.graph.inserting_before(place):
        operands[dim] = editor.joined(parts, dim, column_major=is_column_major(parts[0]))
        joined = editor.call(aten.mm.default, *operands)
        for node in siblings:
            pieces[node] = editor.call(aten.slice.Tensor, joined, dim, start, start + extent(node, dim))
            start += extent(node, dim)
    for node, piece in pieces.items():
        _give_to_matmuls(editor, node, piece)
        if node.users:  # Any other user may depend on the result's strides.
            with editor.graph.inserting_after(piece):
                editor.replace(node, editor.dense(piece))


def _give_to_matmuls(editor: Editor, old: Node, piece: Node) -> None:
    """Lets the matmuls that read a result take its piece of the joined result where that lies."""
    views = cone([old], lambda node: (x for x in node.users if is_view(x) and (x.target in RESHAPES or _is_matrix(x))))
    for view in filter(_is_matrix, views):
        source, is_transposed = as_matrix(view)
        for user in [x for x in view.users if is_plain_matmul(x) and source is old]:
            with editor.graph.inserting_before(user):
                user.replace_input_with(view, editor.view(Matrix(piece, is_transposed)))
    for view in reversed(views):
        editor.drop(view)


def _is_matrix(node: Node) -> bool:
    return getattr(example(node), "ndim", 0) == 2
