"""Shardings, as in DTensor: a mesh, and one placement (`Replicate`, `Partial` or `Shard`) for each of its axes.

Axes shard in order, so a later axis shards what the earlier ones have left of a dim.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from fusion.distributed.mesh import EVERYWHERE, Mesh

Sizes: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Replicate:
    """Every rank along the axis has the whole tensor."""

    def __repr__(self) -> str:
        return "replicated"


@dataclass(frozen=True)
class Partial:
    """Every rank has a tensor of the whole shape, and the value is their reduction by `op`, a key of `REDUCTIONS`."""

    op: str

    def __repr__(self) -> str:
        return f"partial {self.op}"


@dataclass(frozen=True)
class Shard:
    """Each rank has one chunk of the dim. The last chunks may be short or empty.

    With several `blocks`, the dim is first cut into that many equal blocks, and each rank has a chunk of every one, as
    with DTensor's strided shard.
    """

    dim: int
    blocks: int = 1
    chunk: int | None = None
    """The length of a chunk, if it is not that of `torch.chunk`, as when a dim of whole heads is flattened."""

    def chunk_size(self, extent: int, num_ranks: int) -> int:
        return self.chunk or -(-(extent // self.blocks) // num_ranks)

    def span(self, extent: int, num_ranks: int, coordinate: int) -> range:
        """The positions in each block that the rank at `coordinate` has."""
        chunk = self.chunk_size(extent, num_ranks)
        return range(extent // self.blocks)[coordinate * chunk : (coordinate + 1) * chunk]

    def __repr__(self) -> str:
        return (
            f"dim {self.dim}{f' in {self.blocks} blocks' * (self.blocks > 1)}{f' by {self.chunk}' * bool(self.chunk)}"
        )


Placement: TypeAlias = Replicate | Partial | Shard

REPLICATED, SUM = Replicate(), Partial("sum")


@dataclass(frozen=True)
class Sharding:
    """How a tensor is distributed: a mesh, and a placement for each axis."""

    mesh: Mesh
    placements: tuple[Placement, ...]

    @staticmethod
    def whole(mesh: Mesh) -> Sharding:
        """The sharding that replicates a tensor on every rank of the mesh."""
        return Sharding(mesh, (REPLICATED,) * mesh.ndim)

    @property
    def shards(self) -> dict[int, Shard]:
        """The `Shard` placements, by axis."""
        return {axis: each for axis, each in enumerate(self.placements) if isinstance(each, Shard)}

    @property
    def partial_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, each in enumerate(self.placements) if isinstance(each, Partial))

    @property
    def outline(self) -> Sharding:
        """The same sharding with only the dim of each `Shard`, and no blocks or chunk size."""
        plain = (Shard(each.dim) if isinstance(each, Shard) else each for each in self.placements)
        return Sharding(self.mesh, tuple(plain))

    @property
    def is_boxed(self) -> bool:
        """True if every rank holds one box of the tensor's values: nothing is partial, and no shard has blocks."""
        return not self.partial_axes and all(shard.blocks == 1 for shard in self.shards.values())

    def placed(self, axes: Sequence[int], placement: Placement) -> Sharding:
        """The same sharding, but with `placement` along these axes."""
        placements = (placement if axis in axes else each for axis, each in enumerate(self.placements))
        return replace(self, placements=tuple(placements))

    def local_shape(self, shape: Sizes, coordinates: Sequence[int] | None = None) -> Sizes:
        """The shape of one rank's shard. By default it is the first rank's, which is the largest."""
        sizes = list(shape)
        for axis, shard in self.shards.items():
            span = shard.span(sizes[shard.dim], self.mesh.shape[axis], coordinates[axis] if coordinates else 0)
            sizes[shard.dim] = shard.blocks * len(span)
        return tuple(sizes)

    def box(self, shape: Sizes, coordinates: Sequence[int]) -> tuple[range, ...]:
        """The range of global positions that a rank has along each dim. It holds only for dims without blocks."""
        box = [range(size) for size in shape]
        for axis, shard in self.shards.items():
            span = shard.span(len(box[shard.dim]), self.mesh.shape[axis], coordinates[axis])
            box[shard.dim] = box[shard.dim][span.start : span.stop]
        return tuple(box)

    def __repr__(self) -> str:
        return f"({', '.join(map(repr, self.placements))}) on {self.mesh}" if self.mesh.ndim else "whole on every rank"


PLAIN = Sharding.whole(EVERYWHERE)


@dataclass(frozen=True)
class LocalSpec:
    """Describes one rank's shard of a tensor. `shape` is the global shape, and `sizes` the local one."""

    sharding: Sharding
    shape: Sizes
    rank: int

    @property
    def coordinates(self) -> tuple[int, ...] | None:
        return self.sharding.mesh.coordinates(self.rank)

    @property
    def is_held(self) -> bool:
        """True if the rank is in the tensor's mesh."""
        return self.coordinates is not None

    @property
    def sizes(self) -> Sizes:
        return self.sharding.local_shape(self.shape, self.coordinates)

    @property
    def box(self) -> tuple[range, ...]:
        return self.sharding.box(self.shape, self.coordinates or ())

    def coordinate(self, axis: int) -> int:
        assert self.coordinates is not None
        return self.coordinates[axis]

    def is_first(self, axes: Sequence[int]) -> bool:
        """True if the rank is at coordinate 0 along all of these axes."""
        return not any(map(self.coordinate, axes))


@dataclass(frozen=True)
class LocalShape:
    """The first rank's shape after some axes have sharded a tensor, and the `ragged` dims, where others have less."""

    sizes: Sizes
    ragged: frozenset[int] = frozenset()

    def fits(self, placement: Placement, num_ranks: int) -> bool:
        """True if the next axis can have this placement. A ragged dim takes only a plain `torch.chunk` shard."""
        if not isinstance(placement, Shard) or placement == Shard(placement.dim):
            return True
        size = self.sizes[placement.dim]
        covers = placement.chunk_size(size, num_ranks) * num_ranks * placement.blocks >= size
        return placement.dim not in self.ragged and size % placement.blocks == 0 and covers

    def cut(self, placement: Placement, num_ranks: int) -> LocalShape:
        """The local shape after one more axis, of `num_ranks` ranks, has this placement."""
        if not isinstance(placement, Shard):
            return self
        dim, size = placement.dim, self.sizes[placement.dim]
        left = placement.blocks * len(placement.span(size, num_ranks, 0))
        sizes = (*self.sizes[:dim], left, *self.sizes[dim + 1 :])
        return LocalShape(sizes, self.ragged if left * num_ranks == size else self.ragged | {dim})
