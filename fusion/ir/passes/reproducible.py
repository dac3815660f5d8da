"""Makes the bits of a graph's results independent of how it is cut into kernels, and of how those are scheduled.

A traced graph does not say which of its dims is the batch, and almost every choice of a plan depends on sizes. So
batch invariance does not freeze those choices, but removes their effect: each elementwise op is rounded by itself, and
each sum is exact.

The sums use pre-rounding (Demmel and Nguyen, "Fast Reproducible Floating-Point Summation"). Adding a large *anchor* to
a term and taking it away again rounds the term to a multiple of the anchor's last bit. If all terms together stay below
the anchor, they then add up with no rounding, and so in any order.
"""

from __future__ import annotations

import math
from dataclasses import replace

from fusion.ir import arithmetic, primitives
from fusion.ir.attention import functions_of_scores
from fusion.ir.dtypes import DataType, Kind
from fusion.ir.functions import reduce_max, reduce_sum, reduced_count, unreduce, where
from fusion.ir.graph import Graph
from fusion.ir.index import less, maximum
from fusion.ir.scalar import FALSE, TRUE, as_index
from fusion.ir.tensor import Pointwise, Random, Reduce, Scan, Scatter, SegmentedReduce, Tensor, elementwise

SHORT_SUM = 1 << 16
"""Sums of up to this many terms have the same anchors, so padding with zeros changes nothing. A term keeps 34 bits."""
_EXACT_OPS = (None, "max", "min")
"""The ways of combining floats that do not round. A scatter without an op overwrites."""


def make_reproducible(graph: Graph) -> Graph:
    return _with_exact_ops(graph.rewritten(_pre_rounded))


def irreproducible(x: Tensor) -> str | None:
    """Why `make_reproducible` cannot make a row of `x` independent of the other rows, if it cannot."""
    if isinstance(x, Random):
        return "a random number depends on its position in the batch"
    if x.dtype.kind is not Kind.FLOAT:
        return None
    if isinstance(x, Scatter) and x.op not in _EXACT_OPS:
        return "a scatter combines floats with atomics, in no fixed order"
    if isinstance(x, Scan) and x.op not in _EXACT_OPS:
        return "a scan of floats is ordered by the sizes"
    if isinstance(x, SegmentedReduce) and x.op not in _EXACT_OPS:
        return "a sum over bags is ordered by the sizes"
    if isinstance(x, Reduce) and x.op not in (*_EXACT_OPS, "sum"):
        return "a product of floats is ordered by the sizes"
    return None


def _pre_rounded(x: Tensor) -> Tensor:
    """A sum of floats, as exact sums in FP64. In a long sum or one of doubles, a second takes what the first drops."""
    if not (isinstance(x, Reduce) and x.op == "sum" and x.dtype.kind is Kind.FLOAT):
        return x
    count, terms = reduced_count(x.source, x.dims), primitives.cast(x.source, DataType.Double)
    headroom = arithmetic.cast(maximum(count, as_index(SHORT_SUM)) * 4, DataType.Double)
    anchor = primitives.cast(reduce_max(elementwise("abs", x.source), x.dims), DataType.Double) * headroom
    is_finite = anchor < math.inf
    anchor = where(is_finite, anchor, 0)  # With an inf or a NaN among the terms, every order gives the same result.

    def rounded(values: Tensor, to: Tensor) -> Tensor:
        stretched = unreduce(to, terms.shape, x.dims)
        return (values + stretched) - stretched

    total = reduce_sum(leading := rounded(terms, anchor), x.dims)
    needs_rest = TRUE if x.dtype is DataType.Double else less(SHORT_SUM, count)
    if needs_rest is not FALSE:
        rest = reduce_sum(rounded(terms - leading, anchor * math.ulp(1.0) * headroom), x.dims)
        total += where(needs_rest, where(is_finite, rest, 0), 0)
    return primitives.cast(total, x.dtype)


def _with_exact_ops(graph: Graph) -> Graph:
    """Pins each op as exact. A function of attention's scores is never stored, so no plan can change its precision."""
    of_scores, originals = functions_of_scores(graph.nodes), iter(graph.nodes)

    def rule(x: Tensor) -> Tensor:
        if next(originals) not in of_scores and isinstance(x, Pointwise) and x.dtype.kind is Kind.FLOAT:
            return replace(x, pinned=True, approximate=False)
        return x

    return graph.rewritten(rule)
