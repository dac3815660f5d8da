"""Proves which weights are steady, so that a kernel may load them before it waits for the previous kernel.

Each of our kernels waits for its predecessor before it lets its successor start. So once one of them has been launched
in a call of a graph, no later kernel of that call can overlap work from before the call, such as an optimiser's step.
From there on, an argument or a constant is steady if the graph itself does not write it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch.fx import Node

from fusion.frontend.dynamo.importing.importer import Imported
from fusion.frontend.dynamo.internals import HigherOrderOperator, OpOverload
from fusion.frontend.dynamo.nodes import base, example, first, is_view, mutates, written_by_caller, written_operands
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.passes.ownership import only_reads
from fusion.frontend.dynamo.regions.cutting import Region, in_order
from fusion.ir import Tensor
from fusion.ir.attention import AttentionNode
from fusion.ir.index import less
from fusion.ir.movement import view_base
from fusion.ir.passes.simplify import simplify
from fusion.ir.scalar import TRUE, ZERO
from fusion.ir.tensor import ExternCall, ExternMatmul, Input, Matmul, Pointwise, Reduce

MOST_ROWS = 256
"""A larger matmul gains nothing by loading early, and marking its inputs would only make more regions to plan."""
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
"""The views that run as `reshape`, which copies a tensor whose strides are not those that were traced."""
_LIBRARY_EPILOGUE = ("add", "sub", "mul", "div", "neg", "cast")
"""The elementwise ops that a library's matmul might take in."""


def mark_steady(imported: Imported, regions: Sequence[Region], *, is_guarded: bool) -> list[Region]:
    """The regions, with the steady inputs of their few-row matmuls marked.

    `is_guarded` says that the arguments have their traced strides, and that a written one overlaps no other. Nothing
    checks that for a backward graph, or for the body of a higher-order op.
    """
    steps = list(in_order(imported, regions))
    written = {base(x) for step in steps for x in _written(imported, step)}
    written.update(written_by_caller(imported.graph).values())
    weights = {region: _matmul_inputs(imported, region) for region in regions}
    if not any(weights.values()) or (not is_guarded and any(node.op == "placeholder" for node in written)):
        return list(regions)

    def is_steady(x: object) -> bool:
        if not isinstance(x, Input) or example(node := imported.inputs[x]).is_complex():
            return False
        while is_view(node) and node.target is not aten.as_strided.default:
            if node.target in _RESHAPES and not is_guarded:
                return False
            node = first(node)
        return node.op in ("placeholder", "get_attr") and node not in written

    marked, has_launched = [], False
    for step in steps:
        if isinstance(step, Region):
            pairs = zip(step.graph.inputs, step.arguments)
            marked.append(
                _marked(step, {own for own, x in pairs if has_launched and own in weights[step] and is_steady(x)})
            )
            has_launched = has_launched or _launches_a_kernel(step)
        elif _is_opaque(step):
            has_launched = False
    return marked


def _marked(region: Region, chosen: set[object]) -> Region:
    if not chosen:
        return region
    graph = region.graph.rewritten(lambda x: replace(x, steady=True) if isinstance(x, Input) and x in chosen else x)
    return replace(region, graph=graph)


def _written(imported: Imported, step: Region | Node) -> Iterator[Node]:
    """The nodes whose memory a step may write, or hand to something that will."""
    if isinstance(step, Region):
        targets = (step.arguments[each.target] for each in step.graph.outputs if each.target is not None)
        yield from (imported.inputs[x] for x in (*targets, *step.donated) if isinstance(x, Input))
    elif mutates(step) and not _is_opaque(step):
        assert isinstance(step.target, OpOverload)
        yield from written_operands(step.target, step.args, step.kwargs)
    elif not only_reads(step):
        yield from step.all_input_nodes


def _is_opaque(call: Node) -> bool:
    """True for a custom op, a collective or a body, which may switch streams or write memory that it was not given."""
    op = call.target
    is_foreign = isinstance(op, OpOverload) and op.namespace not in ("aten", "prims")
    return (is_foreign or isinstance(op, HigherOrderOperator)) and not only_reads(call)


def _matmul_inputs(imported: Imported, region: Region) -> set[Tensor]:
    """The inputs from which the region's few-row matmuls take their operands, their codes and their scales."""
    matmuls = (x for x in region.graph.nodes if isinstance(x, Matmul | ExternMatmul))
    pending = [
        each for x in matmuls if min(imported.sizes.typical.all(x.shape[-2:])) <= MOST_ROWS for each in x.tensors
    ]
    seen: set[Tensor] = set()
    while pending:
        if (x := pending.pop()) not in seen and not isinstance(x, Matmul | ExternMatmul):
            seen.add(x)
            pending += x.tensors
    return {x for x in seen if isinstance(x, Input)}


def _launches_a_kernel(region: Region) -> bool:
    """Whether the region has work at any size that no library would take over.

    A library's kernel does not count, as it may let its successor start before it has waited itself. If the region
    falls back to ATen, that work is an ordinary launch, which starts only once all earlier kernels have ended.
    """
    graph = simplify(region.graph)
    if any(less(ZERO, extent) is not TRUE for x in graph.nodes for extent in x.shape):
        return False
    if any(isinstance(x, ExternCall | AttentionNode) and not isinstance(x, ExternMatmul) for x in graph.nodes):
        return False
    if any(isinstance(x, Matmul | ExternMatmul) for x in graph.nodes):
        return any(
            isinstance(x, Reduce) or (isinstance(x, Pointwise) and x.op not in _LIBRARY_EPILOGUE) for x in graph.nodes
        )
    return any(each.target is None and not isinstance(view_base(each.value), Input) for each in graph.outputs)
