"""Orders the two matmuls of a linear layer's backward pass so that the one which frees memory comes first.

Autograd takes the input's gradient first, and so holds it together with the saved input. The weight's gradient is
small, and is the last to read that input.
"""

from __future__ import annotations

from torch.fx import Graph, Node

from fusion.frontend.dynamo.collectives import is_wait
from fusion.frontend.dynamo.internals import OpOverload
from fusion.frontend.dynamo.nodes import (
    base,
    example,
    has_memory,
    is_plain_matmul,
    is_view,
    mutates,
    readers,
    traced_value,
)


def free_before_allocating(backward: Graph) -> None:
    """Moves each matmul that frees a larger saved tensor than its result ahead of the matmul before it.

    A graph with collectives keeps its order, in which the weight's gradient hides the transfer of the input's.
    """
    if any(map(is_wait, backward.nodes)):
        return
    previous = None
    for node in list(backward.nodes):
        if not is_plain_matmul(node):
            previous = previous if _is_pure(node) else None
        elif previous is not None and _should_precede(node, previous):
            for each in sorted({node, *_views_behind(node, previous)}):
                previous.prepend(each)
        else:
            previous = node


def _should_precede(matmul: Node, previous: Node) -> bool:
    """Whether the matmul shares an operand with the previous one, and its others are saved tensors that die in it."""
    operands = set(map(base, filter(has_memory, matmul.all_input_nodes)))
    saved = operands - set(map(base, previous.all_input_nodes))
    is_last = all(_is_saved(x) and all(each is matmul or each < previous for each in readers(x)) for x in saved)
    views = _views_behind(matmul, previous)
    is_ready = all(x in views or x < previous for each in (matmul, *views) for x in each.all_input_nodes)
    return saved != operands and is_last and is_ready and sum(map(_nbytes, saved)) > _nbytes(matmul)


def _views_behind(node: Node, place: Node) -> set[Node]:
    """The views that lead to the node's operands, as far as they come after `place`."""
    views = {each for each in node.all_input_nodes if is_view(each) and each > place}
    return views.union(*(_views_behind(each, place) for each in views))


def _is_saved(node: Node) -> bool:
    """Whether the node is an argument that the forward graph has made. Its own arguments outlive the backward pass."""
    return node.op == "placeholder" and not node.name.startswith(("primals", "tangents"))


def _is_pure(node: Node) -> bool:
    is_op = isinstance(node.target, OpOverload) and not mutates(node)
    return is_op or getattr(node.target, "__module__", None) == "_operator"


def _nbytes(node: Node) -> int:
    return int((traced_value(example(node).numel()) or 0) * example(node).itemsize)
