"""Device meshes: the ranks that hold a tensor, arranged in up to three dims."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence


class Mesh:
    """Distinct ranks in row-major order. Its dims are called *axes*, to tell them from a tensor's."""

    def __init__(self, ranks: Sequence[int], shape: Sequence[int]) -> None:
        self._ranks, self._shape = tuple(ranks), tuple(shape)
        self._hash = hash((self._ranks, self._shape))

    @property
    def ranks(self) -> tuple[int, ...]:
        return self._ranks

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return len(self._ranks)

    def coordinates(self, rank: int) -> tuple[int, ...] | None:
        """The rank's position along each axis, or None if it is no member. The empty mesh contains every rank."""
        position = self._positions.get(rank) if self._ranks else 0
        if position is None:
            return None
        return tuple(position // stride % size for stride, size in zip(self._strides, self._shape))

    def peers(self, rank: int, axes: Collection[int]) -> tuple[int, ...]:
        """The ranks whose coordinates differ from this member's only along `axes`, in the mesh's order."""
        positions = [self._positions[rank]]
        for axis in sorted(axes):
            stride, size = self._strides[axis], self._shape[axis]
            positions = [each + (index - each // stride % size) * stride for each in positions for index in range(size)]
        return tuple(self._ranks[position] for position in positions)

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return dict(zip(self._ranks, range(self.size)))

    @functools.cached_property
    def _strides(self) -> tuple[int, ...]:
        return tuple(math.prod(self._shape[axis + 1 :]) for axis in range(self.ndim))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Mesh) and (self._shape, self._ranks) == (other._shape, other._ranks))

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"DeviceMesh({format_ranks(self._ranks)}{f', shape {list(self._shape)}' * (self.ndim > 1)})"


EVERYWHERE = Mesh((), ())
"""The mesh of a plain tensor, which every rank holds whole."""


def format_ranks(ranks: Sequence[int]) -> str:
    shown = ranks if len(ranks) <= 8 else (*ranks[:3], "...", ranks[-1])
    return f"[{', '.join(map(str, shown))}]"
