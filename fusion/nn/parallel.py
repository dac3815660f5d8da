"""The collectives of tensor parallelism, under autograd."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fusion.nn.internals import as_function_result
from fusion.nn.quantized import as_plain, maybe_dequantize
from fusion.nn.utils import canonicalize_device
from fusion.runtime.sharded.agreement import CallSummary, peers_of
from fusion.runtime.sharded.world import default_group, world

# Torch 2.13 renames both.
_all_gather = getattr(dist, "all_gather_single", None) or getattr(dist, "all_gather_into_tensor", None)
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or getattr(dist, "reduce_scatter_tensor", None)


def group_size(user: str, group: dist.ProcessGroup | None) -> int:
    """The number of ranks. `user` names what needs them in an error."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(f"{user} needs a process group; call torch.distributed.init_process_group first")
    return dist.get_world_size(group)


def shard_size(what: str, size: int, group: dist.ProcessGroup | None) -> int:
    """Each rank's share of `size`. Raises unless it divides evenly. `what` names the size in the error."""
    if size % (ranks := group_size("tensor parallelism", group)):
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

    name = "a tensor-parallel Linear"
    """What uses the collectives, for error messages."""

    def __init__(self, group: dist.ProcessGroup | None, sequence_parallel: bool, name: str = name) -> None:
        self.group, self.sequence_parallel, self.name = group, sequence_parallel, name

    def replicate(self, x: Tensor) -> Tensor:
        """Comes before a column-parallel layer: an all-gather under sequence parallelism, and else the identity."""
        self._check(x, is_sent=self.sequence_parallel)
        y: Tensor = _Replicate.apply(x, self.group, self.sequence_parallel)  # type: ignore[no-untyped-call]
        return y

    def reduce(self, x: Tensor) -> Tensor:
        """Comes after a row-parallel layer: a reduce-scatter under sequence parallelism, and else an all-reduce."""
        self._check(x, is_sent=True)
        if self.sequence_parallel:
            shard_size(f"dim 0 of the input of {self.name}", x.shape[0], self.group)
        y: Tensor = _Reduce.apply(x, self.group, self.sequence_parallel)  # type: ignore[no-untyped-call]
        return y

    def _check(self, x: Tensor, *, is_sent: bool) -> None:
        """Raises unless `x` fits the collective. Its gradient is sent even if `x` is not."""
        if not isinstance(x, Tensor):
            raise ValueError(f"{self.name} takes a tensor, but its input is of type {type(x).__name__}")
        if (is_sent or (x.requires_grad and torch.is_grad_enabled())) and not torch.compiler.is_compiling():
            _expect_even_shards(self.name, x, self.group)
        if self.sequence_parallel and x.dim() == 0:
            raise ValueError(f"{self.name} shards dim 0, but its input is 0-d")


def _expect_even_shards(name: str, x: Tensor, group: dist.ProcessGroup | None) -> None:
    """Raises on every rank if their shapes differ. A collective would mix up their rows, or end the process."""
    peers = peers_of(world(), tuple(sorted(dist.get_process_group_ranks(group or default_group()))))
    shard = f"{x.dtype} {list(x.shape)}"
    if peers is not None and peers.mismatch(CallSummary(f"a collective of {name}", shard)):
        raise ValueError(f"{name} needs equal shards on all ranks, but only some have {shard}")


def _replicated(x: Tensor, group: dist.ProcessGroup | None, sequence_parallel: bool) -> Tensor:
    if not sequence_parallel:
        return x.view_as(x)
    assert _all_gather is not None
    x = maybe_dequantize(x)
    whole = x.new_empty(x.shape[0] * dist.get_world_size(group), *x.shape[1:])
    _all_gather(whole, x, group=group)
    return as_function_result(whole)


def _reduced(x: Tensor, group: dist.ProcessGroup | None, sequence_parallel: bool) -> Tensor:
    if not sequence_parallel:
        total = as_plain(x).clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return as_function_result(total)
    assert _reduce_scatter is not None
    shard = x.new_empty(x.shape[0] // dist.get_world_size(group), *x.shape[1:])
    _reduce_scatter(shard, maybe_dequantize(x), group=group)
    return as_function_result(shard)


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
