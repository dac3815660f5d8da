"""Counts the updates that a scatter makes to each element.

An index is often one column, expanded over the features. Then only that column is counted.
"""

from __future__ import annotations

from fusion.frontend.dynamo.ops.table import filled, with_ones
from fusion.ir import DataType, Tensor, primitives
from fusion.ir.functions import broadcast_to
from fusion.ir.scalar import ONE
from fusion.ir.tensor import Broadcast, Shape


def repeats_across(positions: Tensor, shape: Shape, dim: int) -> list[int]:
    """The dims, other than `dim`, across all of which a scatter into `shape` has the same positions."""
    if not isinstance(positions, Broadcast):
        return []
    varying = {each for each, extent in zip(positions.dims, positions.source.shape, strict=True) if extent is not ONE}
    whole = (each for each, extent in enumerate(shape) if extent is positions.shape[each] and extent is not ONE)
    return [each for each in whole if each != dim and each not in varying]


def hits(positions: Tensor, shape: Shape, dim: int) -> Tensor:
    """For each element of `shape`, the number of `positions` along `dim` that name it."""
    repeated = repeats_across(positions, shape, dim)
    if isinstance(positions, Broadcast):
        positions = primitives.broadcast(positions.source, with_ones(positions.shape, repeated), positions.dims)
    zeros, ones = filled(with_ones(shape, repeated), 0, DataType.Int32), filled(positions.shape, 1, DataType.Int32)
    return broadcast_to(primitives.scatter(zeros, positions, ones, dim, "sum"), shape)
