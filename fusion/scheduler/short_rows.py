"""Short rows: a few results of a row's reductions, joined by a `Cat`, such as the k values of a `topk`.

A short row has no loop of its own. It is unrolled, so the thread that has a row's results stores or reduces them all.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from fusion.ir.index import same_count, unflatten
from fusion.ir.movement import Index
from fusion.ir.scalar import as_index
from fusion.ir.tensor import Cat, Reduce, Tensor
from fusion.scheduler.domain import Domain
from fusion.scheduler.segment import Segment

MAX_LENGTH = 16


def find_short_rows(segment: Segment, domain: Domain) -> dict[Tensor, int]:
    """Each tensor that has a short row for each row of the domain, with the dim that the short rows run along."""
    reduced: set[Tensor] = set()
    joined: dict[Tensor, None] = {}
    for x in segment.computed:
        follows_reduction = not reduced.isdisjoint(x.tensors)
        if follows_reduction or isinstance(x, Reduce):
            reduced.add(x)
        if (follows_reduction and isinstance(x, Cat)) or any(each in joined for each in x.tensors):
            joined[x] = None
    return {
        x: dim
        for x in joined
        for dim, extent in enumerate(x.shape)
        if x not in domain.index and extent.is_constant and extent.value <= MAX_LENGTH
        if same_count(x.numel, domain.rows.extent * extent)
    }


def short_row_indices(x: Tensor, dim: int, domain: Domain) -> Iterator[Index]:
    """The index of each element of `x` that belongs to the domain's current row."""
    row = unflatten(domain.rows.index, x.shape[:dim] + x.shape[dim + 1 :])
    return ((*row[:dim], as_index(position), *row[dim:]) for position in range(x.shape[dim].value))


def reduced_indices(x: Reduce, index: Index) -> Iterator[Index]:
    """The index of each element of `x.source` that goes into the element `index` of `x`."""
    kept = iter(index)
    choices = [
        map(as_index, range(extent.value)) if dim in x.dims else [next(kept)]
        for dim, extent in enumerate(x.source.shape)
    ]
    return itertools.product(*choices)
