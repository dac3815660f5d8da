"""Puts the IR of one of our own custom ops in the place of its call, so that it fuses with its neighbours."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph as FxGraph
from torch.fx import Node

from fusion.backends.registry import BACKENDS
from fusion.frontend.dynamo.internals import OpOverload
from fusion.frontend.dynamo.nodes import example, traced_op
from fusion.frontend.dynamo.ops import Unsupported
from fusion.frontend.dynamo.options import Options
from fusion.frontend.inlining import BODIES, EFFECTS, Body, Effect
from fusion.ir import Graph, Scalar, Tensor, primitives
from fusion.ir.arithmetic import Rewriter
from fusion.ir.generator import GENERATOR
from fusion.ir.graph import without_generator
from fusion.ir.scalar import ZERO, as_index
from fusion.ir.tensor import Matmul
from fusion.runtime.stacking import stacked


def body_of(node: Node, options: Options) -> Body | None:
    """The IR of the custom op that the node calls, or None if it calls no op that has one."""
    op = traced_op(node)
    if not isinstance(op, OpOverload) or op._schema.name not in BODIES:
        return None
    if options.backend and not BACKENDS[options.backend].runs_all_ops:
        raise Unsupported("it runs fusion's own kernels")
    names = [argument.name for argument in op._schema.arguments]
    arguments = node.args if node.target is op else [_functional_argument(node, name) for name in names]
    body = BODIES[op._schema.name](example, *arguments)
    if isinstance(body, str):
        raise Unsupported(body)
    if options.matmul == "aten" and any(isinstance(x, Matmul) for x in body.graph.nodes):
        raise Unsupported('the option matmul is "aten", so it runs its own kernels')
    return body


def with_effects(graph: FxGraph, run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Does the host's work for the graph's custom ops before each run, so also when a CUDA graph is replayed."""
    places = {node: place for place, node in enumerate(graph.find_nodes(op="placeholder"))}
    effects: dict[Effect, None] = {}
    for node in graph.nodes:
        if isinstance(op := traced_op(node), OpOverload) and op._schema.name in EFFECTS:
            given = node.args if node.target is op else [node.kwargs.get(each.name) for each in op._schema.arguments]
            effects |= dict.fromkeys(EFFECTS[op._schema.name](*given))

    # Each argument is the place of an input, or else a constant. The function holds no node, so it can be pickled.
    calls = [(f, [(places[x], None) if isinstance(x, Node) else (None, x) for x in xs]) for f, xs in effects]

    def run_with_effects(inputs: list[Any]) -> Any:
        for function, arguments in calls:
            function(*(constant if place is None else inputs[place] for place, constant in arguments))
        return run(inputs)

    return run_with_effects if effects else run


def _functional_argument(node: Node, name: str) -> Any:
    """An argument of an op that writes in place.

    Tracing wraps such an op in one that takes the bases of what is written, and returns their new values too.
    """
    options: Mapping[str, Any] = node.kwargs
    if name in options:
        return options[name]
    stems = [f"_{name}_{place}_" for place in range(options[f"_{name}_length"])]
    views = {key.removeprefix(stem) for stem in stems for key in options if key.startswith(stem)}
    places = [options[stem + "base_index"] for stem in stems]
    if views - {"base_index", "alias"} or len(set(places)) < len(places):
        raise Unsupported("it writes into a view, so it runs its own kernels")
    return [options["_all_bases"][place] for place in places]


def as_returned(
    node: Node, results: list[Tensor], written: Mapping[Node, Tensor], unchanged: Callable[[Node], Tensor]
) -> Tensor | list[Any]:
    """The results of a body as the traced node returns them. A wrapped op also returns the new value of each base."""
    if node.target is traced_op(node):
        return results[0] if isinstance(example(node), torch.Tensor) else results
    bases: Any = node.kwargs["_all_bases"]
    return [
        *results,
        *[None] * (not results),
        *(written[base] if base in written else unchanged(base) for base in bases),
    ]


def stack_before(user: Node, parts: list[Node]) -> Node:
    """Inserts a node that stacks `parts` before `user`."""
    fakes = [example(part) for part in parts]
    with user.graph.inserting_before(user), fakes[0].fake_mode:
        node = user.graph.call_function(stacked, (parts,))
        node.meta["val"] = torch.stack(fakes)
    return node


def instantiate(graph: Graph, given: Sequence[Tensor | Scalar | int]) -> tuple[list[Tensor], dict[int, Tensor]]:
    """The graph's results for these inputs, and the new values of those that it writes."""
    pairs = list(zip(without_generator(graph).inputs, given, strict=True))
    tensors = {declared: x for declared, x in pairs if isinstance(declared, Tensor) and isinstance(x, Tensor)}
    extents = itertools.chain.from_iterable(zip(declared.shape, x.shape) for declared, x in tensors.items())
    numbers = [
        (declared, as_index(x)) for declared, x in pairs if isinstance(declared, Scalar) and not isinstance(x, Tensor)
    ]
    sized = Rewriter({declared: size for declared, size in (*extents, *numbers) if declared.op == "symbol"})

    def fit(x: Tensor) -> Tensor:
        shape = tuple(map(sized, x.shape))
        if x in tensors:  # Torch may spell an extent otherwise.
            return tensors[x] if tensors[x].shape == shape else primitives.narrow(tensors[x], [ZERO] * x.rank, shape)
        operands = tuple(sized(each) if isinstance(each, Scalar) else each for each in x.operands)
        return x if x in GENERATOR else replace(x, operands=operands, shape=shape)

    values = graph.mapping(fit)
    written = {output.target: values[output.value] for output in graph.outputs if output.target is not None}
    return [values[output.value] for output in graph.outputs if output.returned], written
