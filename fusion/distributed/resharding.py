"""Reshards a local tensor: for each transform, packs it, records the transfer, and unpacks what comes back."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusion.distributed import packing, transfers
from fusion.distributed.packing import in_memory, sizes_of
from fusion.distributed.reducible import decoded, encoded
from fusion.distributed.sharding import LocalSpec, Partial, Shard, Sharding
from fusion.distributed.transfers import Transfer
from fusion.distributed.transforms import Transform, TransformKind, plan_reshard
from fusion.ir import primitives
from fusion.ir.ops import REDUCTIONS
from fusion.ir.scalar import constant
from fusion.ir.tensor import Copy, Input, Reshape, Tensor


@dataclass(frozen=True)
class LocalTensor:
    """One rank's shard of a tensor, as a value of that rank's program."""

    spec: LocalSpec
    value: Tensor | None
    """The shard, or None on a rank outside the mesh."""
    ready: int
    """The first round that can read it. It is the same on every rank, and -1 for an argument."""


class Resharder:
    """Builds reshardings, and collects the transfers that they need."""

    def __init__(self) -> None:
        self.transfers: list[Transfer] = []
        """The transfers that this rank takes part in."""
        self.communicates = False
        """True if any rank may have a transfer."""

    def reshard(self, local: LocalTensor, target: Sharding, like: Tensor, current_round: int) -> LocalTensor:
        """The tensor in the sharding `target`. `like` gives its dtype on a rank that has no shard.

        An all-gather waits until `current_round`, so that few whole tensors are held at once. Other transfers start as
        soon as they can.
        """
        for transform in plan_reshard(local.spec.sharding, target):
            before, after = (replace(local.spec, sharding=each) for each in (transform.before, transform.after))
            value = local.value if before.is_held else None
            if transform.kind in (TransformKind.SLICE, TransformKind.TO_PARTIAL):
                local = LocalTensor(
                    after, None if value is None else _without_transfer(value, transform, before), local.ready
                )
                continue
            if transform.is_idle:
                local = LocalTensor(after, value, local.ready)
                continue
            self.communicates = True
            start_round = max(local.ready, current_round if transform.kind is TransformKind.ALL_GATHER else 0)
            transfer = Transfer(transform.kind, (), None, None, start_round, local.ready < start_round)
            if transform.kind is TransformKind.SEND_RECV:
                value = self._send_recv(transfer, value, like, before, after)
            elif value is not None:
                ranks = transform.before.mesh.peers(before.rank, transform.axes)
                value = self._collective(replace(transfer, ranks=ranks), value, transform, before, after)
            local = LocalTensor(after, value, start_round + 1)
        spec = replace(local.spec, sharding=target)
        return LocalTensor(spec, local.value if spec.is_held else None, local.ready)

    def _collective(
        self, transfer: Transfer, x: Tensor, transform: Transform, before: LocalSpec, after: LocalSpec
    ) -> Tensor:
        old, new, num_ranks = (
            transform.before.placements[transform.axes[0]],
            transform.after.placements[transform.axes[0]],
            transform.num_ranks,
        )
        if isinstance(old, Shard):
            x = packing.padded(x, old, num_ranks, after.sizes[old.dim])
        if isinstance(new, Shard):
            x = packing.stack_chunks(x, new, num_ranks)
        if isinstance(old, Partial):
            scatters = isinstance(new, Shard)
            wire = encoded(x, old.op, int(scatters))
            x = decoded(self._send(replace(transfer, op=old.op), wire, sizes_of(wire)[scatters:]), old.op, x.dtype)
        else:
            assert isinstance(old, Shard)
            stacked = sizes_of(x) if isinstance(new, Shard) else (num_ranks, *sizes_of(x))
            x = packing.unstack_chunks(self._send(transfer, x, stacked), old, after.sizes[old.dim])
        return packing.resized(x, new, after.sizes[new.dim]) if isinstance(new, Shard) else x

    def _send(self, transfer: Transfer, x: Tensor, result_sizes: tuple[int, ...]) -> Tensor:
        result = in_memory(x, result_sizes)
        if 0 in result_sizes:  # Then it is empty on all of the ranks.
            return primitives.full(result.shape, constant(0, x.dtype))
        while isinstance(x, Reshape) or is_plain_copy(x):
            x = x.source
        if transfer.kind is TransformKind.ALL_REDUCE or not isinstance(x, Input) or x.on_host:
            x = primitives.copy(x, range(x.rank))
        self.transfers.append(replace(transfer, source=x, result=result))
        return result

    def _send_recv(
        self, transfer: Transfer, x: Tensor | None, like: Tensor, old: LocalSpec, new: LocalSpec
    ) -> Tensor | None:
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


def _without_transfer(x: Tensor, transform: Transform, spec: LocalSpec) -> Tensor:
    """Applies a transform that needs no communication: `SLICE` or `TO_PARTIAL`."""
    placement = transform.after.placements[transform.axes[0]]
    if isinstance(placement, Shard):
        return packing.own_chunk(x, placement, transform.num_ranks, spec.coordinate(transform.axes[0]))
    assert isinstance(placement, Partial)
    identity = constant(REDUCTIONS[placement.op].identity(x.dtype), x.dtype)
    return x if spec.is_first(transform.axes) else primitives.full(x.shape, identity)
