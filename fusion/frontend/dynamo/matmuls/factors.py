"""Moves a constant factor from a matmul's operand to its accumulator, where that spares a scaled copy.

The gradient of LoRA's branch multiplies `s * dy` by two skinny matrices, while the base layer reads `dy` itself.
"""

from __future__ import annotations

from torch.fx import Node

from fusion.frontend.dynamo.matmuls.editor import Editor, cone, is_write
from fusion.frontend.dynamo.matmuls.matrices import RESHAPES, as_product, constant_factor, elements, have_one_layout
from fusion.frontend.dynamo.nodes import base, first, is_plain_matmul, operand
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.passes.pinning import is_pinned

_REARRANGEMENTS = (*RESHAPES, aten.t.default, aten.permute.default)


def move_factors(editor: Editor) -> None:
    in_memory = {base(x) for node in editor.graph.nodes if is_plain_matmul(node) for x in node.all_input_nodes}
    writes = list(filter(is_write, editor.graph.nodes))
    for node in list(editor.graph.nodes):
        if (factor := constant_factor(node)) is None or base(first(node)) not in in_memory or is_pinned(node):
            continue
        views = cone([node], lambda x: (user for user in x.users if user.target in _REARRANGEMENTS))
        readers = [user for view in views for user in view.users if user not in views]
        is_large = elements(node) >= editor.least_elements and have_one_layout(node, first(node))
        is_overwritten = any(node < write < each for write in writes for each in readers)
        if is_large and readers and not is_overwritten and all(_can_scale(each, views) for each in readers):
            editor.replace(node, first(node))
            for each in readers:
                _scale(editor, each, factor)


def _can_scale(node: Node, views: list[Node]) -> bool:
    return (
        node.target is aten.mm.default
        and as_product(node) is not None
        and sum(each in views for each in node.args) == 1
    )


def _scale(editor: Editor, node: Node, factor: float) -> None:
    """Only `addmm` takes a factor. With a beta of 0 it ignores its addend, so any row of B will do as that."""
    with editor.graph.inserting_before(node):
        row = editor.call(aten.select.int, operand(node, 1), 0, 0)
        editor.replace(node, editor.call(aten.addmm.default, row, *node.args, beta=0, alpha=factor))
