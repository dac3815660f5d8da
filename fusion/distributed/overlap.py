"""Cuts a matmul into pieces, so that one piece is computed while another's collective is in flight.

A piece takes the same positions from every rank's chunks of a dim. So it is a smaller tensor with the same sharding,
and can be resharded by itself.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from fusion.distributed.packing import in_each_block, regrouped, sizes_of
from fusion.distributed.resharding import LocalTensor
from fusion.distributed.sharding import LocalSpec, Sharding
from fusion.ir import primitives


@dataclass(frozen=True)
class Overlap:
    """A request for `count` pieces along a dim of a matmul's result."""

    dim: int
    count: int


@dataclass(frozen=True)
class Pieces:
    """How a dim is cut into pieces: it is a sequence of equal periods, and a piece takes the same span of each."""

    period: int
    """The length of a period. It divides every rank's chunk."""
    spans: tuple[range, ...]
    """For each piece, its positions within a period."""

    @staticmethod
    def of(extent: int, count: int, cuts: Iterable[tuple[Sharding, int]]) -> Pieces | None:
        """At most `count` pieces of a dim that is sharded in all the ways in `cuts`.

        Returns None if one of those is uneven, or if the chunks are too short to cut.
        """
        periods = 1
        for sharding, dim in cuts:
            shards = {axis: shard for axis, shard in sharding.shards.items() if shard.dim == dim}
            if any(shard.chunk for shard in shards.values()):
                return None
            periods = math.lcm(
                periods, math.prod(shard.blocks * sharding.mesh.shape[axis] for axis, shard in shards.items())
            )
        period, rest = divmod(extent, periods)
        if rest or (count := min(count, period)) < 2:
            return None
        return Pieces(
            period, tuple(range(period * each // count, period * (each + 1) // count) for each in range(count))
        )

    def spec(self, whole: LocalSpec, dim: int, span: range) -> LocalSpec:
        shape = whole.shape
        return replace(whole, shape=(*shape[:dim], shape[dim] // self.period * len(span), *shape[dim + 1 :]))

    def take(self, local: LocalTensor, dim: int, span: range) -> LocalTensor:
        """One piece of a local tensor."""
        x = local.value
        piece = None if x is None else in_each_block(x, dim, sizes_of(x)[dim] // self.period, span.start, len(span))
        return LocalTensor(self.spec(local.spec, dim, span), piece, local.ready)

    def join(self, pieces: Sequence[LocalTensor], dim: int, whole: LocalSpec) -> LocalTensor:
        """Puts the pieces back together, which undoes `take`."""
        ready, values = max(each.ready for each in pieces), [each.value for each in pieces if each.value is not None]
        if not values:
            return LocalTensor(whole, None, ready)
        periods = whole.sizes[dim] // self.period
        apart = [regrouped(x, dim, 1, periods, len(span)) for x, span in zip(values, self.spans)]
        return LocalTensor(whole, regrouped(primitives.cat(apart, dim + 1), dim, 2, whole.sizes[dim]), ready)
