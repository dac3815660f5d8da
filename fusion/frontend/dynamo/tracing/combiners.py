"""Reads the combiner of an `associative_scan` into scalar expressions, if it is elementwise."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fusion.frontend.dynamo.internals import FakeTensorMode, OpOverload, in_a_new_thread, tree_leaves
from fusion.frontend.dynamo.nodes import SYMBOLIC, example
from fusion.frontend.dynamo.ops import TABLE, Result, Unsupported
from fusion.frontend.dynamo.ops.table import aten, prims
from fusion.frontend.dynamo.tracing.decompositions import decompositions
from fusion.ir import DataType, primitives
from fusion.ir.combining import CombineFunction, parameters
from fusion.ir.graph import Graph, Output
from fusion.ir.passes.simplify import simplify
from fusion.ir.scalar import ONE, ZERO, walk
from fusion.scheduler.inline import Inliner
from fusion.scheduler.schedule.intrinsics import TRAPPING_OPS

Leaves: TypeAlias = Sequence[torch.Tensor]

_UNTAGGED = (aten._to_copy, aten.alias, aten.full, aten.full_like, aten.scalar_tensor, prims.convert_element_type)
"""The elementwise ops that lack torch's `pointwise` tag."""


def wide_type(x: torch.Tensor) -> torch.dtype:
    """The type that a leaf is scanned in. A narrow float is scanned in FP32, and each result rounded once."""
    return torch.float32 if x.is_floating_point() and x.itemsize < 4 else x.dtype


def call_combiner(body: fx.GraphModule, earlier: Leaves, later: Leaves) -> list[torch.Tensor]:
    """Calls a combiner that uses none of its additional inputs. Each result has the type of its operands."""
    unused = [None] * (len(body.graph.find_nodes(op="placeholder")) - 2 * len(earlier))
    results = tree_leaves(body(*earlier, *later, *unused))
    return [result.to(x.dtype) for result, x in zip(results, earlier, strict=True)]


def read_combiner(body: fx.GraphModule, leaves: Leaves) -> CombineFunction:
    """The function that Dynamo's subgraph computes on elements of `leaves`. Raises `Unsupported` if there is none."""
    if any(each.users for each in body.graph.find_nodes(op="placeholder")[2 * len(leaves) :]):
        raise Unsupported("its combiner reads a tensor or a size besides its operands")
    if any(isinstance(each.meta.get("example_value"), SYMBOLIC) and each.users for each in body.graph.nodes):
        raise Unsupported("its combiner computes with a number that is known only at run time")
    traced = in_a_new_thread(lambda: _traced(body, leaves))
    graph = simplify(_imported(traced))
    symbols = dict(zip(graph.inputs, parameters([x.dtype for x in graph.inputs[: len(leaves)]]), strict=True))
    inliner = Inliner(lambda x, index, guard: symbols.get(x), lambda number: number, math.inf)
    results = tuple(inliner.element(each.value, (ZERO,) * each.value.rank) for each in graph.outputs)
    if any(x.op in (*TRAPPING_OPS, "intrinsic") for x in walk(results)):
        raise Unsupported("its combiner checks its data, or calls a function of the prelude")
    return CombineFunction(results)


def _traced(body: fx.GraphModule, leaves: Leaves) -> fx.GraphModule:
    """The combiner in ATen ops. A symbolic size may be any, as no elementwise op depends on it."""
    shape, count = [size if isinstance(size, int) else 2 for size in leaves[0].shape[1:]], len(leaves)
    with FakeTensorMode():
        operands = [torch.empty(shape, dtype=wide_type(x), device=x.device) for x in (*leaves, *leaves)]
        try:
            return make_fx(lambda *xs: call_combiner(body, xs[:count], xs[count:]), decompositions())(*operands)
        except RuntimeError as error:
            raise Unsupported(
                f"its combiner depends on the sizes or the narrow types of its operands ({error})"
            ) from None


def _imported(traced: fx.GraphModule) -> Graph:
    """The combiner as a graph of tensors that have one element each."""
    values: dict[fx.Node, Any] = {}
    *nodes, output = traced.graph.nodes
    for node in nodes:
        if node.op != "placeholder" and not _is_elementwise(node.target):
            raise Unsupported(f"its combiner has {node.target}, which is not elementwise")
        if not isinstance(value := example(node), torch.Tensor) or value.is_complex():
            raise Unsupported("its combiner has a value that is not a real tensor")
        out = Result((ONE,) * value.dim(), DataType.from_torch(value.dtype))
        if isinstance(node.target, OpOverload):
            arguments, options = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = TABLE[node.target.overloadpacket](out, *arguments, **options)
        else:
            values[node] = primitives.placeholder(out.shape, out.dtype)
    inputs = tuple(values[node] for node in traced.graph.find_nodes(op="placeholder"))
    return Graph(inputs, tuple(Output(values[node]) for node in tree_leaves(output.args)))


def _is_elementwise(op: Any) -> bool:
    if not isinstance(op, OpOverload) or op.overloadpacket not in TABLE:
        return False
    return torch.Tag.pointwise in op.tags or op.overloadpacket in _UNTAGGED
