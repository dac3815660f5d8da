"""Takes a rank's part of a tensor along a route: packs it, records the transfer, and unpacks what comes back."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusion.distributed import packing, transfers
from fusion.distributed.packing import in_memory, sizes_of
from fusion.distributed.reducible import decoded, encoded
from fusion.distributed.sharding import Partial, Shard, Sharding, Share
from fusion.distributed.transfers import Transfer
from fusion.distributed.transforms import Move, Way, route
from fusion.ir import primitives
from fusion.ir.ops import REDUCTIONS
from fusion.ir.scalar import constant
from fusion.ir.tensor import Copy, Input, Reshape, Tensor


@dataclass(frozen=True)
class Part:
    share: Share
    value: Tensor | None
    """None on a rank outside the mesh."""
    ready: int
    """The first stage that can have it. It is the same on every rank, and -1 for an argument."""


class Resharder:
    def __init__(self) -> None:
        self.transfers: list[Transfer] = []
        """Those of this rank."""
        self.communicates = False
        """Whether any rank may have one."""

    def reshard(self, part: Part, target: Sharding, like: Tensor, now: int) -> Part:
        """A gather waits until stage `now`, so that few whole tensors are held at once. All else starts when it can."""
        for move in route(part.share.sharding, target):
            before, after = (replace(part.share, sharding=each) for each in (move.before, move.after))
            value = part.value if before.is_held else None
            if move.way in (Way.SLICE, Way.MASK):
                part = Part(after, value and _without_transfer(value, move, before), part.ready)
                continue
            if move.is_idle:
                part = Part(after, value, part.ready)
                continue
            self.communicates = True
            stage = max(part.ready, now if move.way is Way.ALL_GATHER else 0)
            transfer = Transfer(move.way, (), None, None, stage, part.ready < stage)
            if move.way is Way.SEND_RECV:
                value = self._exchange(transfer, value, like, before, after)
            elif value is not None:
                ranks = move.before.mesh.peers(before.rank, move.axes)
                value = self._collective(replace(transfer, ranks=ranks), value, move, before, after)
            part = Part(after, value, stage + 1)
        share = replace(part.share, sharding=target)
        return Part(share, part.value if share.is_held else None, part.ready)

    def _collective(self, transfer: Transfer, x: Tensor, move: Move, before: Share, after: Share) -> Tensor:
        old, new, parts = move.before.placements[move.axes[0]], move.after.placements[move.axes[0]], move.parts
        if isinstance(old, Shard):
            x = packing.padded(x, old, parts, after.sizes[old.dim])
        if isinstance(new, Shard):
            x = packing.dealt(x, new, parts)
        if isinstance(old, Partial):
            scatters = isinstance(new, Shard)
            wire = encoded(x, old.op, int(scatters))
            x = decoded(self._send(replace(transfer, op=old.op), wire, sizes_of(wire)[scatters:]), old.op, x.dtype)
        else:
            assert isinstance(old, Shard)
            stacked = sizes_of(x) if isinstance(new, Shard) else (parts, *sizes_of(x))
            x = packing.joined(self._send(transfer, x, stacked), old, after.sizes[old.dim])
        return packing.resized(x, new, after.sizes[new.dim]) if isinstance(new, Shard) else x

    def _send(self, transfer: Transfer, x: Tensor, result_sizes: tuple[int, ...]) -> Tensor:
        result = in_memory(x, result_sizes)
        if 0 in result_sizes:  # Then it is empty on all of the ranks.
            return primitives.full(result.shape, constant(0, x.dtype))
        while isinstance(x, Reshape) or is_plain_copy(x):
            x = x.source
        if transfer.way is Way.ALL_REDUCE or not isinstance(x, Input) or x.on_host:
            x = primitives.copy(x, range(x.rank))
        self.transfers.append(replace(transfer, source=x, result=result))
        return result

    def _exchange(self, transfer: Transfer, x: Tensor | None, like: Tensor, old: Share, new: Share) -> Tensor | None:
        result = in_memory(like, new.sizes) if new.is_held else None
        if old.is_held or new.is_held:
            ranks = tuple(sorted({*old.sharding.mesh.ranks, *new.sharding.mesh.ranks}))
            sends, receives = tuple(transfers.sends(old, new)), tuple(transfers.receives(old, new))
            x = primitives.copy(x) if isinstance(x, Input) and x.on_host else x
            self.transfers.append(
                replace(transfer, ranks=ranks, source=x, result=result, sends=sends, receives=receives)
            )
        return result


def is_plain_copy(x: Tensor) -> bool:
    return isinstance(x, Copy) and x.order is None and not x.boundary


def _without_transfer(x: Tensor, move: Move, share: Share) -> Tensor:
    placement = move.after.placements[move.axes[0]]
    if isinstance(placement, Shard):
        return packing.own_chunk(x, placement, move.parts, share.part(move.axes[0]))
    assert isinstance(placement, Partial)
    identity = constant(REDUCTIONS[placement.op].identity(x.dtype), x.dtype)
    return x if share.is_first(move.axes) else primitives.full(x.shape, identity)
