"""`DeviceMesh`, and the parallel types that name its dims."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from fusion.distributed.mesh import EVERYWHERE, Mesh
from fusion.distributed.sharding import LocalSpec, Shard, Sharding
from fusion.frontend.builder.literals import as_dim, wrong_type
from fusion.runtime.sharded.world import position
from fusion.scheduler.schedule.nest import ParallelType

MESH_TYPES = (ParallelType.mesh_x, ParallelType.mesh_y, ParallelType.mesh_z)
"""The parallel types of a mesh's dims, from its last dim backward."""


class DeviceMesh(Mesh):
    """A grid of distinct ranks in one to three dims, given as a tensor or as nested sequences. It may be empty."""

    def __init__(self, devices: Sequence[Any] | torch.Tensor = ()) -> None:
        grid = _as_grid(devices)
        ranks = grid.flatten().tolist()
        if ranks and not 1 <= grid.dim() <= len(MESH_TYPES):
            raise RuntimeError(f"a mesh has 1 to {len(MESH_TYPES)} dims, but devices has {grid.dim()}")
        if ranks and min(ranks) < 0:
            raise RuntimeError(f"a rank cannot be negative, but the mesh names {min(ranks)}")
        if len(set(ranks)) < len(ranks):
            raise RuntimeError(
                f"the ranks of a mesh must differ, but {Counter(ranks).most_common(1)[0][0]} is repeated"
            )
        super().__init__(ranks, grid.shape if ranks else ())

    def shard_tensor(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        """This rank's chunk along `axis`, of as many as the mesh has ranks. A rank outside the mesh gets the first."""
        shard = Shard(as_dim(axis, as_torch_tensor(tensor, "tensor").dim()))
        return local_shard(
            tensor, Sharding(Mesh(self.ranks, (self.size,)), (shard,)) if self.size else Sharding.whole(self)
        )


def _as_grid(devices: Any) -> torch.Tensor:
    expected = "a tensor or a rectangular sequence of ints"
    try:
        grid = torch.as_tensor(devices, device="cpu")
    except (RuntimeError, TypeError, ValueError):
        raise wrong_type("devices", expected, devices) from None
    if grid.numel() and (grid.is_floating_point() or grid.is_complex() or grid.dtype is torch.bool):
        raise wrong_type("devices", expected, devices)
    return grid


def as_mesh(mesh: object) -> DeviceMesh:
    if not isinstance(mesh, DeviceMesh):
        raise wrong_type("mesh", "a fusion.multidevice.DeviceMesh", mesh)
    return mesh


def public_mesh(mesh: Mesh) -> DeviceMesh:
    """The `DeviceMesh` that users see for an internal mesh."""
    if isinstance(mesh, DeviceMesh):
        return mesh
    return DeviceMesh() if mesh == EVERYWHERE else DeviceMesh(torch.tensor(mesh.ranks, device="cpu").view(mesh.shape))


def mesh_axis(mesh: Mesh, parallel_type: ParallelType) -> int | None:
    """The dim of the mesh that a parallel type names, if it has that one."""
    if not isinstance(parallel_type, ParallelType):
        raise wrong_type("parallel_type", "a ParallelType", parallel_type)
    return dict(zip(MESH_TYPES, reversed(range(mesh.ndim)))).get(parallel_type)


def as_torch_tensor(tensor: object, name: str) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise wrong_type(name, "a torch.Tensor", tensor)
    return tensor


def local_shard(whole: torch.Tensor, sharding: Sharding, order: Sequence[int] | None = None) -> torch.Tensor:
    """This rank's shard of a whole tensor. It is a dense copy, so that the whole can be freed."""
    spec = LocalSpec(sharding, tuple(whole.shape), position().rank)
    for axis, shard in sharding.shards.items():
        dim, extent = shard.dim, whole.size(shard.dim)
        span = shard.span(extent, sharding.mesh.shape[axis], spec.coordinate(axis) if spec.is_held else 0)
        blocks = torch.unflatten(whole, dim, (shard.blocks, extent // shard.blocks))
        whole = blocks.narrow(dim + 1, span.start if span else 0, len(span)).flatten(dim, dim + 1)
    order = tuple(order or range(whole.dim()))
    return torch.empty_permuted(whole.shape, order, dtype=whole.dtype, device=whole.device).copy_(whole)
