"""The moves that take a tensor from one sharding to another, and what they cost. Only global shapes decide."""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import dataclass

from fusion.distributed.mesh import EVERYWHERE
from fusion.distributed.sharding import REPLICATED, Partial, Placement, Replicated, Shard, Sharding, Sizes

LATENCY_BYTES = 1 << 18
"""About what a fast link moves in the time that it takes to start a collective."""


class Way(enum.Enum):
    """In the order in which they are best taken: those that shrink a tensor first."""

    SLICE = "slice"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    SEND_RECV = "send_recv"
    MASK = "mask"
    """Makes a partial sum of a replicated tensor: all ranks but the first take zeros."""


_DIRECT: dict[tuple[type[Placement], type[Placement]], Way] = {
    (Replicated, Shard): Way.SLICE,
    (Partial, Shard): Way.REDUCE_SCATTER,
    (Shard, Shard): Way.ALL_TO_ALL,
    (Partial, Replicated): Way.ALL_REDUCE,
    (Shard, Replicated): Way.ALL_GATHER,
}
_ORDER = {way: position for position, way in enumerate(Way)}


@dataclass(frozen=True)
class Move:
    way: Way
    axes: tuple[int, ...]
    before: Sharding
    after: Sharding

    @property
    def parts(self) -> int:
        return math.prod(self.before.mesh.shape[axis] for axis in self.axes)

    @property
    def is_idle(self) -> bool:
        """Whether it changes only axes of one rank, along which every placement means the whole."""
        mesh, pairs = self.before.mesh, zip(self.before.placements, self.after.placements)
        return mesh == self.after.mesh and all(old == new or size == 1 for size, (old, new) in zip(mesh.shape, pairs))


@functools.lru_cache(maxsize=1 << 12)
def route(source: Sharding, target: Sharding) -> tuple[Move, ...]:
    """A plain tensor is on any mesh already."""
    current, moves = Sharding.whole(target.mesh) if source.mesh == EVERYWHERE else source, []
    masked = tuple(
        axis
        for axis in target.partial_axes
        if current.mesh != target.mesh or current.placements[axis] != target.placements[axis]
    )
    goal = target.placed(masked, REPLICATED)
    while current != goal:
        moves.append(_along_one_axis(current, goal) or _detour(current, goal))
        current = moves[-1].after
    return (*moves, Move(Way.MASK, masked, goal, target)) if masked else tuple(moves)


@functools.lru_cache(maxsize=1 << 14)
def cost(source: Sharding, target: Sharding, shape: Sizes, itemsize: int) -> float:
    """The bytes that the busiest rank sends, and a charge for each collective.

    An idle move is charged too, so that tensors lie on one rank as they would on several.
    """
    total = 0.0
    for move in route(source, target):
        if move.way not in (Way.SLICE, Way.MASK):
            largest = max(math.prod(each.local_shape(shape)) for each in (move.before, move.after))
            share = 1 if move.way is Way.SEND_RECV else (1 - 1 / move.parts) * (2 if move.way is Way.ALL_REDUCE else 1)
            total += LATENCY_BYTES + largest * itemsize * share
    return total


def _along_one_axis(current: Sharding, goal: Sharding) -> Move | None:
    if current.mesh != goal.mesh:
        return None
    moves = []
    for axis, (old, new) in enumerate(zip(current.placements, goal.placements)):
        way = _DIRECT.get((type(old), type(new)))
        if way is None or not _is_last_cut(current, axis, old):
            continue
        if isinstance(new, Shard):
            stays = isinstance(old, Shard) and old.dim == new.dim
            if stays or not _is_last_cut(current, axis, new) or not _cut_alike_before(current, goal, axis, new.dim):
                continue
        axes: tuple[int, ...] = (axis,)
        if way is Way.ALL_REDUCE:
            axes = tuple(each for each in current.partial_axes if goal.placements[each] == REPLICATED)
        moves.append(Move(way, axes, current, current.placed(axes, new)))
    return min(moves, key=lambda move: _ORDER[move.way], default=None)


def _detour(current: Sharding, goal: Sharding) -> Move:
    """Ranks can swap any boxes. What is not in boxes is reduced or gathered until it is."""
    same_mesh = current.mesh == goal.mesh
    if axes := tuple(axis for axis in current.partial_axes if not (same_mesh and axis in goal.partial_axes)):
        return Move(Way.ALL_REDUCE, axes, current, current.placed(axes, REPLICATED))
    if current.is_boxed and (goal.is_boxed or not same_mesh):
        blocked = {shard.dim for shard in goal.shards.values() if shard.blocks > 1}
        boxed = goal.placed([axis for axis, shard in goal.shards.items() if shard.dim in blocked], REPLICATED)
        return Move(Way.SEND_RECV, (), current, boxed)
    axis = max(
        axis
        for axis, shard in current.shards.items()
        if not (same_mesh and goal.placements[axis] == shard and _cut_alike_before(current, goal, axis, shard.dim))
    )
    return Move(Way.ALL_GATHER, (axis,), current, current.placed([axis], REPLICATED))


def _is_last_cut(sharding: Sharding, axis: int, placement: Placement) -> bool:
    """A later cut of the same dim is of what this one leaves, so it would change its meaning."""
    return not isinstance(placement, Shard) or all(
        other <= axis or shard.dim != placement.dim for other, shard in sharding.shards.items()
    )


def _cut_alike_before(first: Sharding, second: Sharding, axis: int, dim: int) -> bool:
    cuts = [{at: x for at, x in each.shards.items() if at < axis and x.dim == dim} for each in (first, second)]
    return cuts[0] == cuts[1]
