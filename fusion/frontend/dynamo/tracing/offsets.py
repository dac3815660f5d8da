"""Keeps the storage offsets of views of a graph's arguments, where tracing would lose or fix them."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from fusion.frontend.dynamo.internals import guard_storage_offset, is_plain_example
from fusion.frontend.dynamo.nodes import base, example, first, is_view, method_name, returned, written_by_caller
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.running.overlap import overlaps_itself
from fusion.frontend.dynamo.running.wrapper import Boxed
from fusion.frontend.dynamo.tracing.identities import is_idle_dropout, storage_of

_AS_STRIDED = ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter")


def addressed_arguments(module: fx.GraphModule) -> set[fx.Node]:
    """The arguments of Dynamo's graph whose storage the program addresses with `as_strided`.

    An offset that the program gives counts from the start of the storage. The gradient is traced for one distance
    between that and the argument, so Dynamo is told to compile again when the argument's own offset changes.
    """
    given, addressed = module.graph.find_nodes(op="placeholder"), set()
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if is_as_strided(node)):
        *_, root = node.all_input_nodes[0], *viewed_by(node.all_input_nodes[0])
        for argument in given:
            if _shares_storage(argument, root):
                addressed.add(argument)
                if len(node.args) > 3 + (method_name(node) == "as_strided_scatter") or "storage_offset" in node.kwargs:
                    guard_storage_offset(argument)
    return addressed


def untraceable_result(module: fx.GraphModule) -> str | None:
    """Why tracing would get a result wrong, if it would.

    AOTAutograd makes a symbolic view of an argument anew with `as_strided`, which counts in the argument's elements.
    """
    for node in module.graph.output_node().all_input_nodes:
        *views, root = node, *viewed_by(node)
        if views and root.op == "placeholder":
            result, argument = (each.meta["example_value"] for each in (node, root))
            is_resized = result.itemsize != argument.itemsize and result.is_complex() == argument.is_complex()
            if is_resized and any(map(_may_be_symbolic, views)):
                return "it returns a view of an argument with dynamic sizes and elements of another size"
    return None


def has_overlapping_result(module: fx.GraphModule) -> bool:
    """Whether a result that has a gradient may repeat elements, as `unfold` does. Its strides could not hold that."""
    views = (each for node in module.graph.output_node().all_input_nodes for each in (node, *viewed_by(node)))
    examples: Iterator[Any] = (each.meta.get("example_value") for each in views)
    return any(is_plain_example(x) and x.requires_grad and overlaps_itself(x) for x in examples)


def _may_be_symbolic(view: fx.Node) -> bool:
    """Whether a view takes symbolic sizes. A view of one type as another takes no sizes at all."""
    takes_sizes = not any(isinstance(each, torch.dtype) for each in (*view.args, *view.kwargs.values()))
    return takes_sizes and has_free_symbols([each.meta.get("example_value") for each in (view, *view.all_input_nodes)])


def is_as_strided(node: fx.Node) -> bool:
    return method_name(node) in _AS_STRIDED


def viewed_by(node: fx.Node) -> Iterator[fx.Node]:
    """In Dynamo's graph, the tensor that a node views or returns, then the one that this views, and so on."""
    while True:
        is_part = node.target is operator.getitem and isinstance(first(node).meta.get("example_value"), list | tuple)
        operands = (first(node) if is_part else node).all_input_nodes
        if not (sources := [each for each in operands if is_idle_dropout(node) or _shares_storage(node, each)]):
            return
        yield (node := sources[0])


def _shares_storage(a: fx.Node, b: fx.Node) -> bool:
    return (memory := storage_of(a)) is not None and memory is storage_of(b)


def return_views_of_arguments(graph: fx.Graph, results: int) -> None:
    """Makes each of the first `results` outputs that views the new value of a written argument view the argument.

    AOTAutograd gives the caller a view of the argument with the strides and the offset of that output. The new value
    has other strides and no offset.
    """
    output, outputs = graph.output_node(), returned(graph)
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    holders = {copy.args[1]: copy for copy in copies if first(copy).op == "placeholder"}
    by_caller = written_by_caller(graph)
    holders |= {outputs[position]: argument for position, argument in by_caller.items()}
    for position, node in enumerate(outputs[:results]):
        chain = []
        while isinstance(node, fx.Node) and node not in holders and is_view(node):
            chain.append(node)
            node = first(node)
        if position in by_caller or not chain or node not in holders:
            continue
        # Where autograd sees the write, it would take the parts of a split for new tensors, and use their values.
        if holders[node].op == "placeholder" and any(isinstance(example(each), list | tuple) for each in chain):
            continue
        with graph.inserting_before(output), example(node).fake_mode:
            outputs[position] = _replayed(chain, holders[node])
    if outputs != returned(graph):
        output.args = (tuple(outputs),)
        _drop_unused_views(graph)


def _drop_unused_views(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if is_view(node) and not node.users:
            graph.erase_node(node)


def _replayed(chain: list[fx.Node], source: fx.Node) -> fx.Node:
    """Applies views, which are listed last first, to another source."""
    for view in reversed(chain):
        source = view.graph.create_node(view.op, view.target, (source, *view.args[1:]), view.kwargs)
        arguments, options = fx.node.map_arg((source.args, source.kwargs), example)
        source.meta["val"] = view.target(*arguments, **options)  # type: ignore[operator]
    return source


def with_views_of_originals(run: Boxed, graph: fx.Graph, results: int) -> Boxed:
    """Wraps a recorded graph so that its views of arguments view the originals, and not the CUDA graph's copies.

    Only a view with symbolic arguments needs this. AOTAutograd makes any other anew.
    """
    given = graph.find_nodes(op="placeholder")
    views = {
        position: given.index(base(node))
        for position, node in enumerate(returned(graph)[:results])
        if isinstance(node, fx.Node) and base(node).op == "placeholder" and _is_symbolic(node)
    }
    if not views:
        return run

    def run_and_move(arguments: list[Any]) -> Any:
        originals = {position: arguments[source] for position, source in views.items()}
        outputs = list(run(arguments))
        for position, original in originals.items():
            outputs[position] = _moved(outputs[position], original)
        return outputs

    return run_and_move


def _is_symbolic(view: fx.Node) -> bool:
    return is_view(view) and (len(view.all_input_nodes) > 1 or _is_symbolic(first(view)))


def _moved(view: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    memory = original.untyped_storage()
    if view.untyped_storage().data_ptr() == memory.data_ptr():
        return view
    offset = view.storage_offset() + original.storage_offset() * original.itemsize // view.itemsize
    return view.new_empty(0).set_(memory, offset, view.shape, view.stride())
