"""Questions about the nodes of an FX graph, such as which only view another, and which write in place."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, has_side_effect, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusion.backends.torch_internals import named_arguments
from fusion.frontend.dynamo.internals import OpOverload, flex_attention, flex_attention_backward, tree_leaves
from fusion.frontend.dynamo.ops.table import aten
from fusion.ir.extern.matmuls import matmul_sum, row_scaled_mm
from fusion.ir.layout import order_of_strides

MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
FLEX, FLEX_BACKWARD = flex_attention, flex_attention_backward
_ATTENTION = ("fusion::attention", "fusion::attention_backward")
_PLACE_TAGS = ("partitioner_tag", "recompute", "ac_graph_id", "stack_trace")
_LOSS_GEMMS = ("logit_statistics", "logit_exponentials", "rebased_exponentials", "accumulated")
WHY_IN_ATEN = "why_in_aten"
"""The key in a node's `meta` for the reason that `explain` gives, if a pass has made the node a call."""
LOSS_REFUSAL = "loss_refusal"
"""The key in a node's custom `meta` for the reason why a linear layer was not fused with its loss."""
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def example(node: Node) -> Any:
    """The fake tensor, symbolic number, or list of them that tracing gave for the node."""
    if node.op == "get_attr":
        return operator.attrgetter(str(node.target))(node.graph.owning_module)
    return node.meta.get("val")


def has_memory(node: Node) -> bool:
    """True for a strided tensor, unless it is empty. The tokens that order effects are empty, and None at run time."""
    value = example(node)
    is_strided = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return is_strided and not statically_known_true(value.numel() == 0)


def operand(node: Node, position: int) -> Node:
    """A positional argument that is known to be a node."""
    argument = node.args[position]
    assert isinstance(argument, Node)
    return argument


def first(node: Node) -> Node:
    return operand(node, 0)


def insert_call(before: Node, op: Any, *arguments: Any, **options: Any) -> Node:
    """Inserts a call that does part of the work of `before`, and belongs to the same pass and the same checkpoint."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, arguments, options)
    node.meta = {tag: before.meta[tag] for tag in _PLACE_TAGS if tag in before.meta}
    with tree_leaves(example(before))[0].fake_mode:
        node.meta["val"] = op(*map_arg(arguments, example), **options)
    return node


def is_view(node: Node) -> bool:
    """Whether the node's result shares the memory of its first argument."""
    if node.target is operator.getitem:
        return is_view(first(node))
    op = node.target
    views = isinstance(op, OpOverload) and (op.is_view or op is aten._unsafe_view.default)
    return views and isinstance(node.args[0], Node)  # Autograd also takes the conjugate of a mere number.


def base(node: Node) -> Node:
    """The node whose memory this one shares."""
    while is_view(node):
        node = first(node)
    return node


def readers(memory: Node) -> Iterator[Node]:
    """The nodes that take the tensor or a view of it, for more than its sizes."""
    for user in memory.users:
        if is_view(user):
            yield from readers(user)
        elif user.target not in (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default):
            yield user


def same_view(a: Node, b: Node) -> bool:
    """Whether they are one node, or were made from one by the same views."""
    alike = is_view(a) and (a.target, a.args[1:], a.kwargs) == (b.target, b.args[1:], b.kwargs)
    return a is b or (alike and same_view(first(a), first(b)))


def is_plain_matmul(node: Node) -> bool:
    """Whether the node is a matmul without block scales or groups, or a sum of such."""
    return node.target in (*MATMULS, matmul_sum, row_scaled_mm)


def is_flex(node: Node) -> bool:
    return node.target is FLEX or node.target is FLEX_BACKWARD


def is_attention(node: Node) -> bool:
    """Whether the node is one of the ops that may become an attention node: `flex_attention`'s, or fusion's own."""
    return is_flex(node) or (isinstance(node.target, OpOverload) and node.target._schema.name in _ATTENTION)


def is_loss_gemm(node: Node) -> bool:
    """Whether the node is one of the ops that a linear layer with its loss has in the place of its matmuls."""
    op = node.target
    return isinstance(op, OpOverload) and op.namespace == "fusion" and op._opname in _LOSS_GEMMS


def is_complex(value: Any) -> bool:
    return isinstance(value, complex) or (isinstance(value, torch.Tensor) and value.is_complex())


def has_complex(node: Node) -> bool:
    """Whether the node takes or gives a complex tensor or number."""
    values = map_arg((node, node.args, node.kwargs), example)
    return any(map(is_complex, tree_leaves(values)))


def mutates(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def fence(x: torch.Tensor) -> torch.Tensor:
    """A call that stands before or after a write in place to `x`. No kernel's use of that memory moves across it."""
    return x


@has_side_effect
def write_over(op: OpOverload, *arguments: Any) -> None:
    """Writes the results of a pure op over its first operands, which stand between fences. A kernel needs no copies."""
    for operand, result in zip(arguments, op(*arguments), strict=False):
        operand.copy_(result)


def written_operands(op: OpOverload, arguments: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    """The tensors, or nodes, among a call's arguments that the op writes in place."""
    given = named_arguments(op, arguments, options)
    written = (given.get(each.name) for each in op._schema.arguments if each.is_write)
    return [x for x in tree_leaves(list(written)) if x is not None]


def written_inputs(graph: Graph) -> tuple[int, ...]:
    """The positions of the inputs that the graph writes in place."""
    written = {base(first(node)) for node in graph.nodes if mutates(node) and isinstance(node.args[0], Node)}
    return tuple(position for position, node in enumerate(graph.find_nodes(op="placeholder")) if node in written)


def written_by_caller(graph: Graph) -> dict[int, Node]:
    """The outputs that AOTAutograd will copy into inputs, by position, each with its input.

    Where autograd must see a write, the graph does not make it, and only returns the new value.
    """
    given = graph.find_nodes(op="placeholder")
    roles = enumerate(graph.output_node().meta.get("desc", ()))
    targets = {position: role.mutated_input for position, role in roles if hasattr(role, "mutated_input")}
    return {position: node for position, target in targets.items() for node in given if node.meta.get("desc") == target}


def returned(graph: Graph) -> list[Any]:
    outputs = graph.output_node().args[0]
    assert isinstance(outputs, list | tuple)
    return list(outputs)


def returned_bases(graph: Graph) -> set[Node]:
    """The nodes whose memory the graph's outputs share."""
    return set(map(base, graph.output_node().all_input_nodes))


def traced_op(node: Node) -> object:
    """The op that the program called. Tracing wraps one that writes in place, has an effect, or repeats its draws."""
    wrapped = (each for each in node.args if isinstance(each, OpOverload))
    return next(wrapped, node.target)


def main_device(graph: Graph) -> torch.device:
    """Where the graph's kernels run."""
    values = (example(node) for node in graph.nodes)
    on_gpu = (value.device for value in values if isinstance(value, torch.Tensor) and value.is_cuda)
    return next(on_gpu, torch.device("cpu"))


def method_name(node: Node) -> str:
    """The name of what a node of Dynamo's graph calls. A method, a function of `torch` and an ATen op share one."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0] * node.op.startswith("call_")


def called(node: Node) -> Callable[..., Any]:
    """The function that a node of Dynamo's graph calls, which takes a method's tensor as its first argument."""
    function: Callable[..., Any] = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
    return function


def sets_a_mode(node: Node) -> bool:
    """Whether a node of Dynamo's graph enters or leaves a mode. Tensors and numbers have examples, and modes none."""
    has_data = any(each.meta.get("example_value") is not None for each in (node, *node.all_input_nodes))
    return node.op == "call_function" and not has_data


def traced_value(number: Any) -> Any:
    """What a symbolic number was in the call that was traced, or None if it depends on data."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def memory_order(x: torch.Tensor) -> tuple[int, ...]:
    """The dims of a traced tensor from outermost to innermost. One whose stride depends on data keeps its place."""
    sizes = [2 if (size := traced_value(each)) is None else size for each in x.shape]
    return order_of_strides(sizes, [traced_value(each) or 0 for each in x.stride()])


def op_name(node: Node) -> str:
    if isinstance(op := traced_op(node), OpOverload):
        return str(op)
    return getattr(op, "__name__", str(op))
