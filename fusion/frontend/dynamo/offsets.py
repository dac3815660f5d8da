"""Keeps the storage offsets of views of a graph's arguments, where tracing would lose or fix them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.internals import guard_storage_offset
from fusion.frontend.dynamo.nodes import base, example, first, is_view, returned, written_by_caller
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.wrapper import Boxed

_AS_STRIDED = ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter")


def addressed_arguments(module: fx.GraphModule) -> set[int]:
    """The positions of the arguments of Dynamo's graph whose storage the program addresses with `as_strided`.

    An offset that the program gives counts from the start of the storage. The gradient is traced for one distance
    between that and the argument, so Dynamo is told to compile again when the argument's own offset changes.
    """
    given, addressed = module.graph.find_nodes(op="placeholder"), set()
    for node in _calls_of_as_strided(module):
        memory = _storage(node.all_input_nodes[0])
        for position, argument in enumerate(given):
            if memory is not None and _storage(argument) is memory:
                addressed.add(position)
                if _has_offset(node):
                    guard_storage_offset(argument)
    return addressed


def _calls_of_as_strided(module: fx.GraphModule) -> Iterator[fx.Node]:
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if node.op in ("call_function", "call_method")):
        if _name(node) in _AS_STRIDED:
            yield node


def _name(node: fx.Node) -> str:
    """The same for a method, a function of `torch` and an overload of `torch.ops.aten`."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _has_offset(node: fx.Node) -> bool:
    return len(node.args) > 3 + (_name(node) == "as_strided_scatter") or "storage_offset" in node.kwargs


def _storage(node: fx.Node) -> torch.UntypedStorage | None:
    value = node.meta.get("example_value")
    return value.untyped_storage() if isinstance(value, torch.Tensor) and value.layout is torch.strided else None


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
        # Where autograd sees the write, it takes the parts of a split for tensors of their own, and uses their values.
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
    """A CUDA graph runs on copies of the arguments, which have no offsets. This moves views of those to the originals.

    Only a view with symbolic arguments needs it. AOTAutograd makes any other anew.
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
