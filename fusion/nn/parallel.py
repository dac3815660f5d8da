"""The collectives around a tensor-parallel linear layer."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fusion.nn.quantized import maybe_dequantize
from fusion.nn.utils import canonicalize_device
from fusion.runtime.sharded.agreement import CallSummary, peers_of
from fusion.runtime.sharded.world import default_group, world

# Torch 2.13 renames both.
_all_gather = getattr(dist, "all_gather_single", None) or getattr(dist, "all_gather_into_tensor", None)
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or getattr(dist, "reduce_scatter_tensor", None)


def shard_size(what: str, size: int, group: dist.ProcessGroup | None) -> int:
    """Each rank's share of `size`. Raises unless it divides evenly. `what` names the size in the error."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("tensor parallelism needs a process group; call torch.distributed.init_process_group first")
    if size % (ranks := dist.get_world_size(group)):
        raise ValueError(f"{what} is {size}, but {ranks} tensor-parallel ranks must share it evenly")
    return size // ranks


class Sharding(NamedTuple):
    """Says that each rank of a group holds an equal part of a parameter, cut along one dim."""

    group: dist.ProcessGroup | None
    dim: int

    def as_dtensor(self, shard: Tensor) -> Tensor:
        """The shard as a `DTensor`, because a distributed checkpoint would take a plain tensor for a replica.

        Once the process group has been destroyed, there are no ranks to describe, and the shard stays plain.
        """
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import DTensor, Shard

        if not dist.is_initialized():
            return shard
        device = canonicalize_device(None if shard.is_meta else shard.device)
        mesh = DeviceMesh.from_group(self.group or default_group(), device.type)
        return DTensor.from_local(shard, mesh, [Shard(self.dim)], run_check=False)


def local_shard(x: Tensor) -> Tensor:
    """This rank's shard of a `DTensor`. Any other tensor is returned as it is."""
    from torch.distributed.tensor import DTensor

    return x.to_local() if isinstance(x, DTensor) else x


class Collectives:
    """The two collectives of tensor parallelism. The backward pass of each is the forward pass of the other.

    With `sequence_parallel`, tensors outside the layer are sharded along dim 0. Otherwise they are replicated.
    """

    def __init__(self, group: dist.ProcessGroup | None, sequence_parallel: bool) -> None:
        self.group, self.sequence_parallel = group, sequence_parallel

    def replicate(self, x: Tensor) -> Tensor:
        """Comes before a column-parallel layer: an all-gather under sequence parallelism, and else the identity."""
        is_sent = self.sequence_parallel or (
            x.requires_grad and torch.is_grad_enabled()
        )  # Its gradient is all-reduced.
        if is_sent and not torch.compiler.is_compiling():
            _expect_even_shards(x, self.group)
        y: Tensor = _Replicate.apply(x, self.group, self.sequence_parallel)  # type: ignore[no-untyped-call]
        return y

    def reduce(self, x: Tensor) -> Tensor:
        """Comes after a row-parallel layer: a reduce-scatter under sequence parallelism, and else an all-reduce."""
        if not torch.compiler.is_compiling():
            _expect_even_shards(x, self.group)
        y: Tensor = _Reduce.apply(x, self.group, self.sequence_parallel)  # type: ignore[no-untyped-call]
        return y


def _expect_even_shards(x: Tensor, group: dist.ProcessGroup | None) -> None:
    """Raises on every rank if their shapes differ. A collective would mix up their rows, or end the process."""
    peers = peers_of(world(), tuple(sorted(dist.get_process_group_ranks(group or default_group()))))
    shard = f"{x.dtype} {list(x.shape)}"
    if peers is not None and peers.mismatch(CallSummary("a collective of a tensor-parallel Linear", shard)):
        raise ValueError(f"a tensor-parallel Linear needs equal shards on all ranks, but only some have {shard}")


def _replicated(x: Tensor, group: dist.ProcessGroup | None, sequence_parallel: bool) -> Tensor:
    if not sequence_parallel:
        return x.view_as(x)
    assert _all_gather is not None
    x = maybe_dequantize(x)
    whole = x.new_empty(x.shape[0] * dist.get_world_size(group), *x.shape[1:])
    _all_gather(whole, x, group=group)
    return _as_result(whole)


def _reduced(x: Tensor, group: dist.ProcessGroup | None, sequence_parallel: bool) -> Tensor:
    if not sequence_parallel:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return _as_result(total)
    assert _reduce_scatter is not None
    shard = x.new_empty(shard_size("dim 0 of a sequence-parallel Linear's input", x.shape[0], group), *x.shape[1:])
    _reduce_scatter(shard, x.contiguous(), group=group)
    return _as_result(shard)


def _as_result(x: Tensor) -> Tensor:
    """Clones a collective's buffer while tracing.

    Under the Dynamo of torch 2.11, an autograd function that returns what it wrote in place gets a zero gradient.
    """
    return x.clone() if torch.compiler.is_compiling() else x


class _Replicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup | None, sequence_parallel: bool) -> Tensor:
        ctx.group, ctx.sequence_parallel = group, sequence_parallel
        return _replicated(x, group, sequence_parallel)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _reduced(gradient, ctx.group, ctx.sequence_parallel), None, None


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup | None, sequence_parallel: bool) -> Tensor:
        ctx.group, ctx.sequence_parallel = group, sequence_parallel
        return _reduced(x, group, sequence_parallel)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _replicated(gradient, ctx.group, ctx.sequence_parallel), None, None
