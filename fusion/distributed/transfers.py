"""The communication in one rank's program: collectives, and batches of sends and receives.

Time is counted in *rounds*. A transfer starts in one round, and its result can be read from the next on.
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
    """One send or receive: a box of this rank's tensor, and the peer at the other end, which may be this rank."""

    peer: int
    box: Box

    @property
    def numel(self) -> int:
        return math.prod(map(len, self.box))


@dataclass(frozen=True, eq=False)
class Transfer:
    """One collective, or one batch of sends and receives."""

    kind: TransformKind
    ranks: tuple[int, ...]
    """The ranks that take part, in the order of their chunks."""
    source: Tensor | None
    """The tensor that is sent. A collective reads it in row-major order, and an all-reduce overwrites it."""
    result: Input | None
    round: int
    is_early: bool
    """True if its source needs nothing that the round waits for. Ranks agree on this, and so on the start order."""
    op: str = ""
    sends: tuple[Message, ...] = ()
    receives: tuple[Message, ...] = ()

    def nbytes(self, rank: int) -> int:
        """The size of a collective's larger buffer, or the total size of the messages that leave or reach `rank`."""
        ends = [each for each in (self.source, self.result) if each is not None]
        if self.kind is TransformKind.SEND_RECV:
            return (
                sum(each.numel for each in (*self.sends, *self.receives) if each.peer != rank) * ends[0].dtype.itemsize
            )
        return max(math.prod(sizes_of(each)) for each in ends) * ends[0].dtype.itemsize


def sends(source: LocalSpec, target: LocalSpec) -> Iterator[Message]:
    """The messages that this rank sends, to reshard a tensor from `source` to `target`."""
    for peer in target.sharding.mesh.ranks if source.is_held else ():
        if (box := _supplied(source, replace(target, rank=peer))) is not None:
            yield Message(peer, _relative(box, source.box))


def receives(source: LocalSpec, target: LocalSpec) -> Iterator[Message]:
    """The messages that this rank receives, to reshard a tensor from `source` to `target`."""
    for peer in source.sharding.mesh.ranks if target.is_held else ():
        if (box := _supplied(replace(source, rank=peer), target)) is not None:
            yield Message(peer, _relative(box, target.box))


def _supplied(sender: LocalSpec, receiver: LocalSpec) -> Box | None:
    """The box of global positions that the sender sends to the receiver, if any.

    Among replicas, the sender is the one at the receiver's own coordinates. Receivers outside the senders' mesh are
    spread over the replicas by their rank.
    """
    mesh = sender.sharding.mesh
    place = mesh.coordinates(receiver.rank) or mesh.coordinates(mesh.ranks[receiver.rank % mesh.size])
    assert place is not None
    if any(sender.coordinate(axis) != place[axis] for axis in range(mesh.ndim) if axis not in sender.sharding.shards):
        return None
    box = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(sender.box, receiver.box))
    return box if all(box) else None


def _relative(box: Box, frame: Box) -> Box:
    return tuple(range(inner.start - outer.start, inner.stop - outer.start) for inner, outer in zip(box, frame))
