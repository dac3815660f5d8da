"""The communication in one rank's program.

Time is counted in *stages*. A transfer starts in one, and its result can be read from the next on.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from fusion.distributed.packing import sizes_of
from fusion.distributed.sharding import LocalSpec
from fusion.distributed.transforms import TransformKind
from fusion.ir.tensor import Input, Tensor

Box: TypeAlias = tuple[range, ...]


@dataclass(frozen=True)
class Message:
    """A box of this rank's tensor, and the rank that it goes to or comes from. That may be this one."""

    peer: int
    box: Box

    @property
    def numel(self) -> int:
        return math.prod(map(len, self.box))


@dataclass(frozen=True, eq=False)
class Transfer:
    kind: TransformKind
    ranks: tuple[int, ...]
    """Those that take part, in the order of their chunks."""
    source: Tensor | None
    """Only the row-major order of its elements counts, but for parcels. An all-reduce overwrites it."""
    result: Input | None
    round: int
    is_early: bool
    """Whether its source needs nothing that the stage waits for. Ranks agree on this, and so on the order of starts."""
    op: str = ""
    sends: tuple[Message, ...] = ()
    receives: tuple[Message, ...] = ()

    def nbytes(self, rank: int) -> int:
        """The size of the larger buffer. For parcels, that of all which leave or reach `rank`."""
        ends = [each for each in (self.source, self.result) if each is not None]
        if self.kind is TransformKind.SEND_RECV:
            return (
                sum(each.numel for each in (*self.sends, *self.receives) if each.peer != rank) * ends[0].dtype.itemsize
            )
        return max(math.prod(sizes_of(each)) for each in ends) * ends[0].dtype.itemsize


def sends(source: LocalSpec, target: LocalSpec) -> Iterator[Message]:
    for peer in target.sharding.mesh.ranks if source.is_held else ():
        if (box := _supplied(source, replace(target, rank=peer))) is not None:
            yield Message(peer, _relative(box, source.box))


def receives(source: LocalSpec, target: LocalSpec) -> Iterator[Message]:
    for peer in source.sharding.mesh.ranks if target.is_held else ():
        if (box := _supplied(replace(source, rank=peer), target)) is not None:
            yield Message(peer, _relative(box, target.box))


def _supplied(sender: LocalSpec, receiver: LocalSpec) -> Box | None:
    """Among replicas, a receiver takes from those in its own place. Receivers that have none take turns."""
    mesh = sender.sharding.mesh
    place = mesh.coordinates(receiver.rank) or mesh.coordinates(mesh.ranks[receiver.rank % mesh.size])
    assert place is not None
    if any(sender.coordinate(axis) != place[axis] for axis in range(mesh.ndim) if axis not in sender.sharding.shards):
        return None
    box = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(sender.box, receiver.box))
    return box if all(box) else None


def _relative(box: Box, frame: Box) -> Box:
    return tuple(range(inner.start - outer.start, inner.stop - outer.start) for inner, outer in zip(box, frame))
