"""Takes a reduction of a whole tensor row by row, if that tensor comes from a reduction of its rows.

The maximum of a norm's result, for a tensorwise FP8 scale, is an example. The kernel that normalises a row can then
take that row's maximum too, and the matrix is not read again.
"""

from __future__ import annotations

import itertools

from fusion.ir import primitives
from fusion.ir.graph import Graph
from fusion.ir.movement import elementwise_ancestors
from fusion.ir.scalar import ONE
from fusion.ir.tensor import Reduce, Tensor

MAX_ANCESTORS = 64
"""The most values that are looked at behind a reduction, so that the pass stays linear."""


def total_by_rows(graph: Graph) -> Graph:
    def rule(x: Tensor) -> Tensor:
        if not (isinstance(x, Reduce) and x.rank == 0 and x.source.rank > 1):
            return x
        ancestors = itertools.islice(elementwise_ancestors(x.source), MAX_ANCESTORS)
        if not any(_reduces_rows_like(each, x.source) for each in ancestors):
            return x
        rows = primitives.reduce(x.op, x.source, [x.source.rank - 1])
        return primitives.reduce(x.op, rows, range(rows.rank))

    return graph.rewritten(rule) if any(isinstance(x, Reduce) and x.rank == 0 for x in graph.nodes) else graph


def _reduces_rows_like(x: Tensor, matrix: Tensor) -> bool:
    """Whether `x` reduces the last dim of a tensor that has the rows of `matrix`."""
    if not isinstance(x, Reduce) or x.dims != (x.source.rank - 1,) or x.numel is ONE:
        return False
    return x.source.numel is matrix.numel and x.source.shape[-1] is matrix.shape[-1]
