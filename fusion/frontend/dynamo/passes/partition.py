"""Splits a training graph in two with PyTorch's min-cut partitioner, which recomputes what is cheaper than saving.

The partitioner assumes that recomputing a value gives the same value. That fails for ATen's random ops, and for sums,
whose order differs from kernel to kernel. Where it would matter, the node is tagged and the graph is cut again.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from fusion.frontend.dynamo.attention.recomputation import recompute_masks
from fusion.frontend.dynamo.internals import OpOverload, aot_config, min_cut_rematerialization_partition
from fusion.frontend.dynamo.nodes import example, has_memory, returned
from fusion.frontend.dynamo.ops import TABLE
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.passes.draws import is_backward, name_draws, reads_generator
from fusion.frontend.dynamo.passes.early_reductions import reduce_early
from fusion.frontend.dynamo.passes.pinning import accumulates, is_matmul, is_pinned, jumps, mark_pinned
from fusion.frontend.dynamo.passes.pool_codes import save_codes
from fusion.frontend.dynamo.subgraphs import subgraphs_of, with_subgraphs

_MAY_ACCUMULATE = ("avg_pool", "norm", "scatter", "index_add", "index_reduce", "index_put", "embedding")
"""Parts of the names of ops that add up terms in some of their forms."""
_LEAST_BUDGET = 1e-9
"""With a memory budget of exactly zero, the partitioner ignores the tags that tell it to save a value."""


def partition(
    joint: fx.GraphModule, inputs: Any, *, cuda_graphs: bool, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    _respell_views(joint.graph)
    if not inputs:  # It is a nested compile region, all of which was traced in the backward pass.
        _tag_forward(joint.graph, options["num_fwd_outputs"])
    name_draws(joint.graph, only_forward=True)
    _tag(filter(_has_drawing_subgraph, joint.graph.nodes), CheckpointPolicy.MUST_SAVE)
    _tag(_results_of_checkpoints(joint.graph), CheckpointPolicy.MUST_SAVE)
    reduce_early(joint.graph)
    mark_pinned(joint.graph)
    save_codes(joint.graph)
    recompute_masks(joint.graph)
    for node in filter(is_backward, filter(reads_generator, joint.graph.nodes)):
        node.meta["partitioner_tag"] = "must_be_in_backward"
    if cuda_graphs:  # A CUDA graph cannot rewind the generator.
        _tag(filter(reads_generator, joint.graph.nodes), CheckpointPolicy.MUST_SAVE)
    budget = max(aot_config.activation_memory_budget, _LEAST_BUDGET)
    # Torch's graph-safe rewinding draws from generators of its own, and so serves only ops that draw nothing.
    with aot_config.patch(graphsafe_rng_functionalization=cuda_graphs, activation_memory_budget=budget):
        for _ in range(len(joint.graph.nodes)):
            forward, backward = min_cut_rematerialization_partition(joint, inputs, **options)
            _drop_stray_draws(backward)
            recomputed = _computed(forward.graph) & _computed(backward.graph)
            redrawn = (node for node in joint.graph.nodes if node.name in recomputed and reads_generator(node))
            mismatched = _mismatched_sums(joint.graph, backward.graph, recomputed)
            # For a draw that must be recomputed, the partitioner saves and restores the generator's state.
            if not _tag(redrawn, CheckpointPolicy.MUST_RECOMPUTE) | _tag(mismatched, CheckpointPolicy.MUST_SAVE):
                _keep_unchecked_last(forward.graph, options["num_fwd_outputs"])
                return forward, backward
    raise RuntimeError("torch's partitioner keeps recomputing a value that the backward pass needs bit for bit")


def _tag_forward(joint: fx.Graph, results: int) -> None:
    """Marks the nodes that the first `results` outputs need as those of the forward pass."""
    needed = {each for each in returned(joint)[:results] if isinstance(each, fx.Node)}
    for node in reversed(joint.nodes):
        if node in needed:
            node.meta["partitioner_tag"] = "is_forward"
            needed.update(node.all_input_nodes)


def _results_of_checkpoints(joint: fx.Graph) -> Iterator[fx.Node]:
    """The values that a checkpoint with a matmul hands to later work.

    Eager saves such a value if that work's gradient needs it. The partitioner would run the last matmul again for it.
    """
    forward = {node for node in joint.nodes if node.op == "call_function" and not is_backward(node)}
    costly = {node.meta.get("ac_graph_id") for node in forward if is_matmul(node)} - {None}
    for node in (x for x in forward if x.meta.get("ac_graph_id") in costly and has_memory(x)):
        outside = (x for x in node.users if x in forward and "ac_graph_id" not in x.meta)
        if any(x.target is not aten.alias.default and has_memory(x) for x in outside):
            yield node


def _has_drawing_subgraph(node: fx.Node) -> bool:
    """Whether a subgraph of the node reads torch's generator, which the partitioner could not rewind for it."""
    graphs = (each.graph for subgraph in subgraphs_of(node) for each in with_subgraphs(subgraph))
    return not is_backward(node) and any(reads_generator(each) for graph in graphs for each in graph.nodes)


def _keep_unchecked_last(forward: fx.Graph, results: int) -> None:
    """Marks the generator states that the partitioner saves after the tensors whose versions must not be checked.

    AOTAutograd counts the marked tensors, and skips the check for that many of the last ones.
    """
    mark, saved = "saved_tensor_with_no_vc_check", returned(forward)[results:]
    tensors = [node for node in saved if isinstance(example(node), Tensor)]
    for node in itertools.dropwhile(lambda node: not node.meta.get(mark), tensors):
        node.meta[mark] = True


def _respell_views(graph: fx.Graph) -> None:
    """Replaces views by those that the partitioner knows to be cheap, as it would save the result of any other."""
    for node in graph.find_nodes(op="call_function", target=aten.detach.default):
        node.target = aten.alias.default
    for node in graph.find_nodes(op="call_function", target=aten.transpose.int):
        source, first, second = node.args
        if dims := list(range(example(node).dim())):
            dims[first], dims[second] = dims[second], dims[first]
        node.target, node.args = aten.permute.default, (source, dims)


def _tag(nodes: Iterable[fx.Node], policy: CheckpointPolicy) -> bool:
    """Tags the nodes and their several results. Returns whether there were any."""
    tagged = [each for node in nodes for each in (node, *node.users) if each is node or each.target is operator.getitem]
    for node in tagged:
        node.meta["recompute"] = policy
    return bool(tagged)


def _computed(graph: fx.Graph) -> set[str]:
    """The names of the nodes that a graph computes. A node has one name in the joint graph and in both passes."""
    return {node.name for node in graph.nodes if node.op == "call_function"}


def _drop_stray_draws(backward: fx.GraphModule) -> None:
    """Drops the unused copies of forward draws that the partitioner leaves, as they would advance the generator."""
    for node in reversed(backward.graph.nodes):
        if not node.users and reads_generator(node) and not is_backward(node):
            backward.graph.erase_node(node)
            backward.graph.eliminate_dead_code()
    backward.recompile()


def _mismatched_sums(joint: fx.Graph, backward: fx.Graph, recomputed: set[str]) -> set[fx.Node]:
    """The recomputed sums that the backward pass would set against a saved value that holds their first bits.

    An example is `d == d.amin()`, with the distances `d` added up again and their minimum saved. A decision that both
    passes make, such as `d < cutoff`, counts too, unless the sum is a matmul, which keeps its order.
    """
    sums = {node for node in joint.nodes if node.name in recomputed and is_pinned(node) and _is_ordered(node)}
    if not sums:
        return set()
    carried: dict[str, set[fx.Node]] = {}
    for node in joint.nodes:
        operands = () if accumulates(node) else node.all_input_nodes
        carried[node.name] = sums.intersection([node]).union(*(carried[each.name] for each in operands))

    own = {node.name: {node} for node in sums}
    old: dict[fx.Node, set[fx.Node]] = {}
    new: dict[fx.Node, set[fx.Node]] = {}
    mismatched: set[fx.Node] = set()
    for node in backward.nodes:
        if node.op == "placeholder":
            if not node.name.startswith("tangents"):
                old[node], new[node] = carried.get(node.name, set()), set()
        elif node.op != "output" and all(each in old for each in node.all_input_nodes):  # Gradients decide nothing.
            operands = () if accumulates(node) else node.all_input_nodes
            old[node] = set().union(*(old[each] for each in operands))
            new[node] = own.get(node.name, set()).union(*(new[each] for each in operands))
            mismatched |= old[node] & new[node]
            if node.name in recomputed and jumps(node):
                mismatched.update(filter(_can_save_reduction, new[node]))
    return mismatched


def _can_save_reduction(node: fx.Node) -> bool:
    """Whether tagging a reduction can get it saved. One that is tagged and still recomputed has a budget of zero."""
    return accumulates(node) and not is_matmul(node) and node.meta.get("recompute") is not CheckpointPolicy.MUST_SAVE


def _is_ordered(node: fx.Node) -> bool:
    """Whether the node's bits may depend on the order of a sum."""
    if not isinstance(op := node.target, OpOverload):
        return False
    is_custom = op.namespace not in ("aten", "prims") and op.overloadpacket not in TABLE
    return accumulates(node) or is_custom or any(part in op._opname for part in _MAY_ACCUMULATE)
