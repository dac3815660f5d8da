"""Plans a resharding as a sequence of transforms, and estimates its cost. Every rank makes the same plan."""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import dataclass

from fusion.distributed.mesh import EVERYWHERE
from fusion.distributed.sharding import REPLICATED, Partial, Placement, Replicate, Shard, Sharding, Sizes

LATENCY_BYTES = 1 << 18
"""About what a fast link moves in the time that it takes to start a collective."""


class TransformKind(enum.Enum):
    """A collective or a local op. The order is that of preference: those that shrink a tensor come first."""

    SLICE = "slice"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    SEND_RECV = "send_recv"
    TO_PARTIAL = "to_partial"
    """Makes a replicated tensor partial: all ranks but the first take the reduction's identity."""


_DIRECT: dict[tuple[type[Placement], type[Placement]], TransformKind] = {
    (Replicate, Shard): TransformKind.SLICE,
    (Partial, Shard): TransformKind.REDUCE_SCATTER,
    (Shard, Shard): TransformKind.ALL_TO_ALL,
    (Partial, Replicate): TransformKind.ALL_REDUCE,
    (Shard, Replicate): TransformKind.ALL_GATHER,
}
_ORDER = {kind: position for position, kind in enumerate(TransformKind)}


@dataclass(frozen=True)
class Transform:
    """One collective or local op, which changes a tensor's placement along the mesh's `axes`."""

    kind: TransformKind
    axes: tuple[int, ...]
    before: Sharding
    after: Sharding

    @property
    def num_ranks(self) -> int:
        return math.prod(self.before.mesh.shape[axis] for axis in self.axes)

    @property
    def is_idle(self) -> bool:
        """True if it changes only axes of one rank, along which every placement means the whole tensor."""
        mesh, pairs = self.before.mesh, zip(self.before.placements, self.after.placements)
        return mesh == self.after.mesh and all(old == new or size == 1 for size, (old, new) in zip(mesh.shape, pairs))


@functools.lru_cache(maxsize=1 << 12)
def plan_reshard(source: Sharding, target: Sharding) -> tuple[Transform, ...]:
    """The transforms that take a tensor from `source` to `target`. A plain tensor is replicated on any mesh."""
    current, transforms = Sharding.whole(target.mesh) if source.mesh == EVERYWHERE else source, []
    masked = tuple(
        axis
        for axis in target.partial_axes
        if current.mesh != target.mesh or current.placements[axis] != target.placements[axis]
    )
    goal = target.placed(masked, REPLICATED)
    while current != goal:
        transforms.append(_direct_transform(current, goal) or _indirect_transform(current, goal))
        current = transforms[-1].after
    return (*transforms, Transform(TransformKind.TO_PARTIAL, masked, goal, target)) if masked else tuple(transforms)


@functools.lru_cache(maxsize=1 << 14)
def reshard_cost(source: Sharding, target: Sharding, shape: Sizes, itemsize: int) -> float:
    """The bytes that the busiest rank sends, plus `LATENCY_BYTES` for each collective.

    An idle transform is charged too, so that tensors are sharded on one rank as they would be on several.
    """
    total = 0.0
    for transform in plan_reshard(source, target):
        if transform.kind not in (TransformKind.SLICE, TransformKind.TO_PARTIAL):
            largest = max(math.prod(each.local_shape(shape)) for each in (transform.before, transform.after))
            fraction = (
                1
                if transform.kind is TransformKind.SEND_RECV
                else (1 - 1 / transform.num_ranks) * (2 if transform.kind is TransformKind.ALL_REDUCE else 1)
            )
            total += LATENCY_BYTES + largest * itemsize * fraction
    return total


def _direct_transform(current: Sharding, goal: Sharding) -> Transform | None:
    """The preferred transform that gives some axis its final placement, or None if there is none."""
    if current.mesh != goal.mesh:
        return None
    transforms = []
    for axis, (old, new) in enumerate(zip(current.placements, goal.placements)):
        kind = _DIRECT.get((type(old), type(new)))
        if kind is None or not _is_last_cut(current, axis, old):
            continue
        if isinstance(new, Shard):
            stays = isinstance(old, Shard) and old.dim == new.dim
            if stays or not _is_last_cut(current, axis, new) or not _cut_alike_before(current, goal, axis, new.dim):
                continue
        axes: tuple[int, ...] = (axis,)
        if kind is TransformKind.ALL_REDUCE:
            axes = tuple(each for each in current.partial_axes if goal.placements[each] == REPLICATED)
        transforms.append(Transform(kind, axes, current, current.placed(axes, new)))
    return min(transforms, key=lambda transform: _ORDER[transform.kind], default=None)


def _indirect_transform(current: Sharding, goal: Sharding) -> Transform:
    """A transform for when no direct one exists.

    Sends and receives can turn any boxed sharding into any other. A sharding that is not boxed is first reduced or
    gathered until it is.
    """
    same_mesh = current.mesh == goal.mesh
    if axes := tuple(axis for axis in current.partial_axes if not (same_mesh and axis in goal.partial_axes)):
        return Transform(TransformKind.ALL_REDUCE, axes, current, current.placed(axes, REPLICATED))
    if current.is_boxed and (goal.is_boxed or not same_mesh):
        blocked = {shard.dim for shard in goal.shards.values() if shard.blocks > 1}
        boxed = goal.placed([axis for axis, shard in goal.shards.items() if shard.dim in blocked], REPLICATED)
        return Transform(TransformKind.SEND_RECV, (), current, boxed)
    axis = max(
        axis
        for axis, shard in current.shards.items()
        if not (same_mesh and goal.placements[axis] == shard and _cut_alike_before(current, goal, axis, shard.dim))
    )
    return Transform(TransformKind.ALL_GATHER, (axis,), current, current.placed([axis], REPLICATED))


def _is_last_cut(sharding: Sharding, axis: int, placement: Placement) -> bool:
    """True unless a later axis shards the same dim. That shards what this one leaves, so this one cannot change."""
    return not isinstance(placement, Shard) or all(
        other <= axis or shard.dim != placement.dim for other, shard in sharding.shards.items()
    )


def _cut_alike_before(first: Sharding, second: Sharding, axis: int, dim: int) -> bool:
    """True if the axes before `axis` shard `dim` in the same way in both shardings."""
    cuts = [{at: x for at, x in each.shards.items() if at < axis and x.dim == dim} for each in (first, second)]
    return cuts[0] == cuts[1]
