"""How a tensor lies on a mesh: one placement for each axis.

Axes cut in order, so a later one cuts what the earlier ones have left of a dim.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from fusion.distributed.mesh import EVERYWHERE, Mesh

Sizes: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Replicate:
    def __repr__(self) -> str:
        return "replicated"


@dataclass(frozen=True)
class Partial:
    """Each rank has a whole tensor, and the value is their reduction by a row of `REDUCTIONS`."""

    op: str

    def __repr__(self) -> str:
        return f"partial {self.op}"


@dataclass(frozen=True)
class Shard:
    """The dim is equal blocks, and each rank has its chunk of every one. The last chunks may be short or empty."""

    dim: int
    blocks: int = 1
    chunk: int | None = None
    """The length of a chunk, if it is not that of `torch.chunk`, as when a dim of whole heads is flattened."""

    def chunk_size(self, extent: int, num_ranks: int) -> int:
        return self.chunk or -(-(extent // self.blocks) // num_ranks)

    def span(self, extent: int, num_ranks: int, coordinate: int) -> range:
        """The positions in each block that one rank has."""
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
    mesh: Mesh
    placements: tuple[Placement, ...]

    @staticmethod
    def whole(mesh: Mesh) -> Sharding:
        return Sharding(mesh, (REPLICATED,) * mesh.ndim)

    @property
    def shards(self) -> dict[int, Shard]:
        return {axis: each for axis, each in enumerate(self.placements) if isinstance(each, Shard)}

    @property
    def partial_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, each in enumerate(self.placements) if isinstance(each, Partial))

    @property
    def outline(self) -> Sharding:
        """Which dims are cut, and not how."""
        plain = (Shard(each.dim) if isinstance(each, Shard) else each for each in self.placements)
        return Sharding(self.mesh, tuple(plain))

    @property
    def is_boxed(self) -> bool:
        """Whether what each rank has is one box of the tensor's values."""
        return not self.partial_axes and all(shard.blocks == 1 for shard in self.shards.values())

    def placed(self, axes: Sequence[int], placement: Placement) -> Sharding:
        placements = (placement if axis in axes else each for axis, each in enumerate(self.placements))
        return replace(self, placements=tuple(placements))

    def local_shape(self, shape: Sizes, coordinates: Sequence[int] | None = None) -> Sizes:
        """By default that of the first rank, which is the largest."""
        sizes = list(shape)
        for axis, shard in self.shards.items():
            span = shard.span(sizes[shard.dim], self.mesh.shape[axis], coordinates[axis] if coordinates else 0)
            sizes[shard.dim] = shard.blocks * len(span)
        return tuple(sizes)

    def box(self, shape: Sizes, coordinates: Sequence[int]) -> tuple[range, ...]:
        """The positions that a rank has along each dim that is not cut in blocks."""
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
    """What one rank has of a tensor. `shape` is that of the whole."""

    sharding: Sharding
    shape: Sizes
    rank: int

    @property
    def coordinates(self) -> tuple[int, ...] | None:
        return self.sharding.mesh.coordinates(self.rank)

    @property
    def is_held(self) -> bool:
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
        return not any(map(self.coordinate, axes))


@dataclass(frozen=True)
class LocalShape:
    """What the axes so far have left of a tensor on the first rank, and the dims of which others have less."""

    sizes: Sizes
    ragged: frozenset[int] = frozenset()

    def fits(self, placement: Placement, num_ranks: int) -> bool:
        """Whether the next axis can place it so. Where ranks differ, only `torch.chunk` means the same to all."""
        if not isinstance(placement, Shard) or placement == Shard(placement.dim):
            return True
        size = self.sizes[placement.dim]
        covers = placement.chunk_size(size, num_ranks) * num_ranks * placement.blocks >= size
        return placement.dim not in self.ragged and size % placement.blocks == 0 and covers

    def cut(self, placement: Placement, num_ranks: int) -> LocalShape:
        if not isinstance(placement, Shard):
            return self
        dim, size = placement.dim, self.sizes[placement.dim]
        left = placement.blocks * len(placement.span(size, num_ranks, 0))
        sizes = (*self.sizes[:dim], left, *self.sizes[dim + 1 :])
        return LocalShape(sizes, self.ragged if left * num_ranks == size else self.ragged | {dim})
