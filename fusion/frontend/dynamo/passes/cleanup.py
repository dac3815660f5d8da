"""Drops the copies and repeats that tracing leaves in a graph, and adds the copies that partitioning loses."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusion.frontend.dynamo.internals import OpOverload
from fusion.frontend.dynamo.nodes import (
    base,
    example,
    first,
    is_flex,
    is_view,
    mutates,
    operand,
    returned,
    returned_bases,
    written_by_caller,
    written_inputs,
)
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.passes.narrow_sorts import narrow_sort_keys
from fusion.frontend.dynamo.passes.permutations import gather_by_inverses


def clean_up(graph: fx.Graph) -> None:
    narrow_sort_keys(graph)
    gather_by_inverses(graph)
    held = returned_bases(graph)
    _drop_idle_copies(graph, held)
    _drop_relayouts(graph)
    _drop_transposed_block_lists(graph)
    _respell_ones(graph)
    _drop_repeats(graph, held | {first(node) for node in held if node.target is operator.getitem})


def _drop_idle_copies(graph: fx.Graph, held: set[fx.Node]) -> None:
    """Drops copies that change nothing, as an idle dropout leaves, or a cast to FP32 that autocast casts back.

    One stays if the caller holds either side.
    """
    if any(mutates(node) and node.target is not aten.copy_.default for node in graph.nodes):
        return
    for node in graph.nodes:
        if (source := _copied(node)) is None:
            continue
        is_private = node not in held and base(source) not in held and base(source).op == "call_function"
        copied, original = example(node), example(source)
        layouts = ((each.stride(), each.storage_offset()) for each in (copied, original))
        if is_private and not (original.is_conj() or original.is_neg()) and statically_known_true(sym_eq(*layouts)):
            between = first(node)
            node.replace_all_uses_with(source)
            graph.erase_node(node)
            if not between.users and between is not source:
                graph.erase_node(between)


def _copied(node: fx.Node) -> fx.Node | None:
    """The node of which this one is a clone, or a cast to a wider float and back."""
    if node.target is aten.clone.default:
        return first(node)
    if node.target is not aten._to_copy.default or first(node).target is not aten._to_copy.default:
        return None
    source = first(first(node))
    before, wide, after = map(example, (source, first(node), node))
    is_exact = before.is_floating_point() and wide.is_floating_point() and wide.itemsize > before.itemsize > 1
    return source if is_exact and (before.dtype, before.device) == (after.dtype, after.device) else None


def _drop_relayouts(graph: fx.Graph) -> None:
    """Gives the new value of a written input the input's strides without a copy, so that a scatter stays in place."""
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if (relayout := operand(write, 1)).target is aten.copy.default:
            layout, value = first(relayout), operand(relayout, 1)
            is_update = value.args[:1] == (first(write),) and len(value.users) == 1 and not is_view(value)
            if layout.target is aten.empty_strided.default and is_update:
                value.meta["val"] = example(relayout)
                relayout.replace_all_uses_with(value)
                graph.erase_node(relayout)
                graph.erase_node(layout)


def _drop_transposed_block_lists(graph: fx.Graph) -> None:
    """Drops the lists of a block mask that go by key block. They take a sort to make, and nothing here reads them."""
    for node in filter(is_flex, graph.nodes):
        position = next(position for position, each in enumerate(node.args) if isinstance(each, tuple))
        lists: Any = node.args[position]
        node.update_arg(position, (*lists[:6], *[None] * len(lists[6:-3]), *lists[-3:]))
        unused = {x for x in lists[6:-3] if isinstance(x, fx.Node)}
        while unused:
            unused.remove(last := max(unused))
            if last.op == "call_function" and not last.users and not last.is_impure():
                unused.update(last.all_input_nodes)
                graph.erase_node(last)


def _respell_ones(graph: fx.Graph) -> None:
    """Writes each `x.new_ones(())`, such as the scale of an FP8 matmul, without its `x`, so that all are one value."""
    for node in graph.find_nodes(op="call_function", target=aten.new_ones.default):
        if (one := example(node)).dim() == 0 and not node.kwargs.get("pin_memory"):
            node.target, node.args, node.kwargs = aten.full.default, ([], 1), {"dtype": one.dtype, "device": one.device}


def _drop_repeats(graph: fx.Graph, held: set[fx.Node]) -> None:
    """Computes once what each layer would compute again, such as a mask. Results stay apart, as they may be changed.

    Torch's own pass would also merge two calls of `randn_like`, and take `-0.0` for `0.0`.
    """
    seen: dict[tuple[object, str], fx.Node] = {}
    for node in graph.nodes:
        if mutates(node):
            seen.clear()
        elif _is_repeatable(node) and base(node) not in held:
            earlier = seen.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)


def _is_repeatable(node: fx.Node) -> bool:
    if node.op != "call_function" or node.meta.get("unbacked_bindings"):
        return False
    if isinstance(node.target, OpOverload):
        return node.target.namespace in ("aten", "prims") and torch.Tag.nondeterministic_seeded not in node.target.tags
    return node.target.__module__ == "_operator"


def save_old_values(joint: fx.Graph, forward: fx.Graph, backward: fx.Graph, results: int) -> None:
    """Saves a copy of each input that the backward pass recomputes from, and that is overwritten before it runs.

    The forward graph's outputs after the first `results` are what is saved. An input has one name in all three graphs.
    """
    by_caller = {node.name for node in written_by_caller(joint).values()}
    overwritten = (by_caller | _written(forward)) - _written(backward)
    output, outputs = forward.output_node(), returned(forward)
    first_write = next(filter(mutates, forward.nodes), output)
    for position, node in enumerate(outputs):
        if position >= results and isinstance(node, fx.Node) and base(node).name in overwritten:
            with forward.inserting_before(max(first_write, node.next)), example(node).fake_mode:
                outputs[position] = copy = forward.call_function(aten.clone.default, (node,))
                copy.meta["val"] = example(node).clone()
    output.args = (tuple(outputs),)


def _written(graph: fx.Graph) -> set[str]:
    given = graph.find_nodes(op="placeholder")
    return {given[position].name for position in written_inputs(graph)}
