"""What `batch_invariant` needs of the front end: no op whose tracing depends on the batch, and a list of what is left.

`ir/passes/reproducible.py` settles the bits of elementwise ops and sums, and the schedulers those of tensor-core work.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusion.frontend.dynamo.collectives import is_start, is_wait
from fusion.frontend.dynamo.compiled import CompiledGraph
from fusion.frontend.dynamo.internals import OpOverload, tree_leaves, unset_fake_temporarily
from fusion.frontend.dynamo.nodes import example, first, op_name, traced_op
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.regions.cutting import Region, in_order
from fusion.frontend.dynamo.tracing.decompositions import Decomposition
from fusion.ir.passes.reproducible import irreproducible
from fusion.ir.tensor import ExternMatmul, Matmul

_EXACT = frozenset(
    "_assert_async _local_scalar_dense _to_copy _unique2 as_strided_scatter cat clone copy diagonal_scatter "  # noqa: SIM905
    "histc index index_copy index_fill index_select isin masked_scatter masked_select nonzero repeat_interleave "
    "select_scatter slice_scatter sort unique_consecutive unique_dim".split()
)
"""The ops of ATen that only move, compare or count elements."""


def with_separate_biases(decompositions: Mapping[Any, Decomposition]) -> dict[Any, Decomposition]:
    """Adds the decomposition of a linear layer's `addmm` into a rounded `mm` and an addition.

    Torch traces a linear layer in that way unless its input is contiguous, as a slice may be only in a batch of one.
    """
    otherwise = decompositions.get(aten.addmm.default, lambda *_, **__: NotImplemented)

    def addmm(bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **scales: Any) -> Any:
        is_linear = not scales and (bias.dim(), bias.dtype) == (1, a.dtype)
        return aten.mm.default(a, b) + bias if is_linear else otherwise(bias, a, b, **scales)

    return {**decompositions, aten.addmm.default: addmm}


def batch_dependent_work(compiled: CompiledGraph) -> Iterator[str]:
    """Describes each piece of a graph whose bits may depend on the batch."""
    for item in in_order(compiled.imported, compiled.regions):
        if isinstance(item, Region):
            yield from filter(None, map(irreproducible, item.graph.nodes))
            yield from (f"a matmul runs in a library: {reason}" for reason in _library_matmuls(compiled, item))
        elif (reason := compiled.imported.calls[item]) is not None and not _is_exact(item):
            yield f"{op_name(item)} runs in a library: {reason}"


def _library_matmuls(compiled: CompiledGraph, region: Region) -> list[str]:
    """The bodies of fusion's own ops have matmuls that were never offered, and so stay in their region either way."""
    if not any(isinstance(x, Matmul | ExternMatmul) for x in region.graph.nodes):
        return []
    with unset_fake_temporarily():
        return compiled.regions[region].library_reasons(compiled.examples(region), compiled.imported.device)


def _is_exact(call: fx.Node) -> bool:
    """Whether a call has just one right result, whichever algorithm its library picks."""
    op, values = traced_op(call), tree_leaves([example(each) for each in (call, *call.all_input_nodes)])
    if not any(isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex()) for x in values):
        return True
    if is_start(call) or is_wait(call):
        return "reduce" not in op_name(call)
    if op in (aten.mm.default, aten.bmm.default):  # An outer product, such as that of RoPE's angles, adds nothing up.
        return statically_known_true(example(first(call)).size(-1) == 1)
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return False
    name = op._opname.removesuffix("_")
    if name == "index_put":
        return not (any(call.args[3:]) or call.kwargs.get("accumulate"))
    return name in _EXACT
