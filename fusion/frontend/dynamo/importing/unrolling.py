"""Writes out very short sums, such as those over the query heads that share a key, so that they fuse like any op."""

from __future__ import annotations

import functools

from fusion.ir import Graph, Tensor, primitives
from fusion.ir.scalar import ONE, ZERO, as_index
from fusion.ir.tensor import Reduce

MAX_TERMS = 8


def unroll_short_sums(graph: Graph) -> Graph:
    return graph.rewritten(_unrolled)


def _unrolled(x: Tensor) -> Tensor:
    """A short sum as additions. One along the last dim stays a reduction, which loads its terms as one vector."""
    if not isinstance(x, Reduce) or x.op != "sum" or len(x.dims) != 1 or x.dims[0] == x.source.rank - 1:
        return x
    (dim,), shape = x.dims, x.source.shape
    if not (shape[dim].is_constant and 1 < shape[dim].value <= MAX_TERMS):
        return x

    def term(position: int) -> Tensor:
        starts = [as_index(position) if each == dim else ZERO for each in range(len(shape))]
        return primitives.narrow(x.source, starts, (*shape[:dim], ONE, *shape[dim + 1 :]))

    total = functools.reduce(functools.partial(primitives.pointwise, "add"), map(term, range(shape[dim].value)))
    return primitives.reshape(total, x.shape)
