"""Cuts a matrix product into pieces, so that one piece is multiplied while another is on its way.

A piece takes the same stretch of every rank's chunks of a dim. So it is a smaller tensor with the same sharding, and
can be resharded by itself.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from fusion.distributed.packing import in_each_block, regrouped, sizes_of
from fusion.distributed.resharding import Part
from fusion.distributed.sharding import Sharding, Share
from fusion.ir import primitives


@dataclass(frozen=True)
class Overlap:
    """Asks for `count` pieces along a dim of a product's result."""

    dim: int
    count: int


@dataclass(frozen=True)
class Pieces:
    run: int
    """A length that divides every chunk."""
    spans: tuple[range, ...]
    """What each piece has of every run."""

    @staticmethod
    def of(extent: int, count: int, cuts: Iterable[tuple[Sharding, int]]) -> Pieces | None:
        """For a dim that is cut in all of these ways. None if one is uneven, or leaves nothing to cut."""
        runs = 1
        for sharding, dim in cuts:
            shards = {axis: shard for axis, shard in sharding.shards.items() if shard.dim == dim}
            if any(shard.chunk for shard in shards.values()):
                return None
            runs = math.lcm(runs, math.prod(shard.blocks * sharding.mesh.shape[axis] for axis, shard in shards.items()))
        run, rest = divmod(extent, runs)
        if rest or (count := min(count, run)) < 2:
            return None
        return Pieces(run, tuple(range(run * each // count, run * (each + 1) // count) for each in range(count)))

    def share(self, whole: Share, dim: int, span: range) -> Share:
        shape = whole.shape
        return replace(whole, shape=(*shape[:dim], shape[dim] // self.run * len(span), *shape[dim + 1 :]))

    def take(self, part: Part, dim: int, span: range) -> Part:
        x = part.value
        piece = x and in_each_block(x, dim, sizes_of(x)[dim] // self.run, span.start, len(span))
        return Part(self.share(part.share, dim, span), piece, part.ready)

    def join(self, pieces: Sequence[Part], dim: int, whole: Share) -> Part:
        ready, values = max(each.ready for each in pieces), [each.value for each in pieces if each.value is not None]
        if not values:
            return Part(whole, None, ready)
        runs = whole.sizes[dim] // self.run
        apart = [regrouped(x, dim, 1, runs, len(span)) for x, span in zip(values, self.spans)]
        return Part(whole, regrouped(primitives.cat(apart, dim + 1), dim, 2, whole.sizes[dim]), ready)
