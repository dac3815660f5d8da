"""Translates between torch's DTensors and our shardings.

Importing DTensor takes a second, so this module does that only once it has been given one.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

import torch

from fusion.distributed.mesh import EVERYWHERE, Mesh
from fusion.distributed.sharding import REPLICATED, LocalSpec, Partial, Placement, Shard, Sharding
from fusion.runtime.sharded.calls import ArgumentSpec
from fusion.runtime.sharded.internals import strided_shard
from fusion.runtime.sharded.world import world

_OPS = {"sum": "sum", "product": "prod", "max": "max", "min": "min"}
_meshes: weakref.WeakKeyDictionary[Any, Mesh] = weakref.WeakKeyDictionary()


def is_dtensor(x: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def local_and_spec(x: Any) -> tuple[torch.Tensor, ArgumentSpec]:
    """A DTensor's local shard, and its sharding and global shape."""
    with torch.no_grad():
        local = x.to_local()
    # It may be the result of a collective that is still under way.
    local = local.wait() if hasattr(local, "wait") else local
    placements = tuple(_placement(each, x.dim()) for each in x.placements)
    return local, ArgumentSpec(Sharding(mesh_of(x.device_mesh), placements), tuple(x.shape))


def mesh_of(device_mesh: Any) -> Mesh:
    """Our mesh for a torch `DeviceMesh`. Its process groups are reused for our collectives."""
    if (mesh := _meshes.get(device_mesh)) is None:
        ranks = device_mesh.mesh
        mesh = _meshes[device_mesh] = Mesh(ranks.flatten().tolist(), ranks.shape)
        for group in device_mesh.get_all_groups() if device_mesh.get_coordinate() is not None else ():
            world().adopt(group)
    return mesh


def _placement(placement: Any, rank: int) -> Placement:
    from torch.distributed import tensor as dtensor

    if placement.is_replicate():
        return REPLICATED
    if isinstance(placement, dtensor.Shard | strided_shard()):
        return Shard(placement.dim % rank, int(getattr(placement, "split_factor", 1)))
    if type(placement) is dtensor.Partial and placement.reduce_op in _OPS:
        return Partial(_OPS[placement.reduce_op])
    raise RuntimeError(f"a DTensor that is placed as {placement!r} cannot be an input; redistribute it first")


def as_dtensor(local: torch.Tensor, spec: LocalSpec, device_mesh: Any) -> Any:
    from torch.distributed import tensor as dtensor

    def placement(ours: Placement) -> Any:
        if isinstance(ours, Shard):
            return dtensor.Shard(ours.dim) if ours.blocks == 1 else strided_shard()(ours.dim, split_factor=ours.blocks)
        if isinstance(ours, Partial):
            return dtensor.Partial(next(name for name, op in _OPS.items() if op == ours.op))
        return dtensor.Replicate()

    sharding = Sharding.whole(mesh_of(device_mesh)) if spec.sharding.mesh == EVERYWHERE else spec.sharding
    # A DTensor's strides are the same on all ranks, and the order of a small shard's would tell nothing.
    strides = torch.empty(spec.shape, device="meta").stride()
    placements = [*map(placement, sharding.placements)]
    return dtensor.DTensor.from_local(
        local.contiguous(), device_mesh, placements, shape=torch.Size(spec.shape), stride=strides
    )
