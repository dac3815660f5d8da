"""Traces `associative_scan` as one scan if its combiner is elementwise, or else as a tree of the combiner's ops.

Both do linear work in both passes. Torch's own gradient builds a matrix with the square of the length, and takes each
tensor of a tuple for independent of the others.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import (
    guard_or_false,
    has_free_unbacked_symbols,
    statically_known_true,
    sym_eq,
)

from fusion.frontend.dynamo.internals import is_plain_example, starts_transform, tree_leaves
from fusion.frontend.dynamo.nodes import method_name
from fusion.frontend.dynamo.ops import Unsupported
from fusion.frontend.dynamo.reporting import log
from fusion.frontend.dynamo.subgraphs import higher_order_name, with_subgraphs
from fusion.frontend.dynamo.tracing.combiners import Leaves, read_combiner, wide_type
from fusion.frontend.dynamo.tracing.scan_gradient import DifferentiableScan
from fusion.scheduler.gpu.scan import MAX_COMPONENTS

RADIX = 4
"""How many elements one thread combines in turn. Each level of the tree is this many times shorter than the last."""
_SPARE_CHUNKS = 3

Combine: TypeAlias = Callable[[Leaves, Leaves], Leaves]


def expand_associative_scans(module: fx.GraphModule) -> None:
    """Replaces each scan of Dynamo's graph and its subgraphs, unless its length depends on data."""
    is_transformed = any(starts_transform(node.target) for each in with_subgraphs(module) for node in each.graph.nodes)
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            scans = [node for node in each.graph.nodes if higher_order_name(node) == "associative_scan"]
            for node in scans:
                if not has_free_unbacked_symbols(node.meta["example_value"][0].size(0)):
                    node.target = associative_scan
                    try:
                        node.kwargs = {"combiner": _combiner(each, node, is_transformed=is_transformed)}
                    except Unsupported as reason:
                        log(f"an associative_scan runs as a tree of kernels unless it is a sum, as {reason}")
            if scans:
                each.recompile()


def _combiner(module: fx.GraphModule, scan: fx.Node, *, is_transformed: bool) -> str:
    """The combiner for one scan kernel, as JSON. Raises `Unsupported` with the reason if the scan needs the tree."""
    arguments: Any = scan.args
    body, nodes, _ = arguments
    leaves = [each.meta["example_value"] for each in nodes]
    if is_transformed or not all(map(is_plain_example, leaves)):
        raise Unsupported("it is under a transform such as vmap, or takes a tensor subclass")
    if not all(x.dim() == leaves[0].dim() and guard_or_false(sym_eq(x.shape, leaves[0].shape)) for x in leaves):
        raise Unsupported("its tensors differ in shape")
    # The scan of the gradient has a matrix and a vector.
    if len(leaves) * (len(leaves) + 1 if any(x.requires_grad for x in leaves) else 1) > MAX_COMPONENTS:
        raise Unsupported("it has too many tensors")
    return read_combiner(getattr(module, body.target), leaves).to_json()


def associative_scan(
    body: fx.GraphModule, leaves: Leaves, additional_inputs: Sequence[Any], combiner: str | None = None
) -> Leaves:
    """The inclusive scan along dim 0. For a tree, a dynamic length is guarded to a range that one tree serves."""
    if _only_adds(body, len(leaves)) and all(x.dtype is not torch.bool for x in leaves):
        return tuple(x.cumsum(0, dtype=x.dtype) for x in leaves)
    if statically_known_true((length := leaves[0].size(0)) <= 1):
        return tuple(x.clone() for x in leaves)
    if combiner is not None:
        results = DifferentiableScan.apply(body, combiner, *(x.to(wide_type(x)) for x in leaves))  # type: ignore[no-untyped-call]
        return tuple(result.to(x.dtype) for result, x in zip(results, leaves, strict=True))

    def combine(left: Leaves, right: Leaves) -> Leaves:
        return tree_leaves(body(*left, *right, *additional_inputs))

    most = length if isinstance(length, int) else RADIX**3
    while most < length:
        most *= RADIX**2
    return tuple(x.contiguous() for x in _scan(combine, leaves, length, most))


def _only_adds(body: fx.GraphModule, count: int) -> bool:
    """Whether each result is the sum of its own two arguments."""
    given = body.graph.find_nodes(op="placeholder")
    results = tree_leaves(body.graph.output_node().args)
    pairs = ({left, right} for left, right in zip(given[:count], given[count:]))
    return all(method_name(x) == "add" and set(x.args) == pair and not x.kwargs for x, pair in zip(results, pairs))


def _scan(combine: Combine, leaves: Leaves, live: int, most: int) -> Leaves:
    """Reduces each chunk, scans those totals, and scans each chunk on from the total before it.

    Only the first `live` elements are data, and `most` is a constant bound on their number. A level with a symbolic
    length has spare chunks, as torch would guard on a size of 1.
    """
    length = leaves[0].size(0)
    chunks = -(-most // RADIX) if isinstance(length, int) or most <= RADIX else length // RADIX + _SPARE_CHUNKS
    columns = list(zip(*(_in_chunks(x, live, chunks).unbind(1) for x in leaves)))
    if most > RADIX:
        totals = _scan(combine, functools.reduce(combine, columns), live // RADIX, -(-most // RADIX))
        continued = combine([x[:-1] for x in totals], [x[1:] for x in columns[0]])
        columns[0] = tuple(torch.cat([x[:1], rest]) for x, rest in zip(columns[0], continued))
    return [_resized(torch.stack(each, 1).flatten(0, 1), length) for each in zip(*accumulate(columns, combine))]


def _in_chunks(x: torch.Tensor, live: int, chunks: int) -> torch.Tensor:
    """Splits dim 0 into chunks. The combiner has no known identity, so copies of the first element pad them.

    Results that combine padding are unused, but may overflow. So the padding takes no gradient, which could be NaN.
    """
    padded = _resized(x, chunks * RADIX)
    if not statically_known_true(live == chunks * RADIX):
        is_live = torch.arange(chunks * RADIX, device=x.device) < live
        padded = padded.where(is_live.view(-1, *[1] * (x.dim() - 1)), x[:1].detach())
    return torch.unflatten(padded, 0, (chunks, RADIX))


def _resized(x: torch.Tensor, length: int) -> torch.Tensor:
    """Cuts `x` short, or extends it by a few elements whose values do not matter."""
    if not statically_known_true(length <= x.size(0)):
        x = torch.cat([x, x[-1:].detach().expand(_SPARE_CHUNKS * RADIX, *x.shape[1:])])
    return x[:length]
