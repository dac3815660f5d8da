"""`DistributedTensor` and `Sharding`: how an argument and a result are sharded over a mesh."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fusion.distributed import sharding
from fusion.distributed.sharding import LocalSpec, Shard
from fusion.frontend.builder.literals import as_dim, as_ints
from fusion.frontend.builder.multidevice.meshes import DeviceMesh, as_mesh, as_torch_tensor, mesh_axis, public_mesh
from fusion.runtime.sharded.calls import ArgumentSpec
from fusion.scheduler.schedule.nest import ParallelType


class _OnMesh:
    _sharding: sharding.Sharding

    @property
    def mesh(self) -> DeviceMesh:
        return public_mesh(self._sharding.mesh)

    def axis_sharded_on(self, parallel_type: ParallelType) -> int:
        """The tensor's dim that is sharded along this dim of the mesh, or -1 if there is none."""
        axis = mesh_axis(self._sharding.mesh, parallel_type)
        shard = None if axis is None else self._sharding.shards.get(axis)
        return -1 if shard is None else shard.dim


class Sharding(_OnMesh):
    """How an output is sharded, and its global shape."""

    def __init__(self, spec: LocalSpec) -> None:
        self._sharding, self.global_shape = spec.sharding, torch.Size(spec.shape)

    def __repr__(self) -> str:
        return f"Sharding({list(self.global_shape)}, {self._sharding})"


class DistributedTensor(_OnMesh):
    """This rank's part of a tensor, which is replicated until a dim is said to be sharded.

    Only uneven shards need `global_shape`. With an empty mesh, it is a plain tensor.
    """

    def __init__(self, local: torch.Tensor, mesh: DeviceMesh, global_shape: Sequence[int] | None = None) -> None:
        self._local, self._sharding = as_torch_tensor(local, "local"), sharding.Sharding.whole(as_mesh(mesh))
        self._shape = None if global_shape is None else tuple(as_ints(global_shape, "global_shape"))
        if self._shape is not None and any(size < 0 for size in self._shape):
            raise RuntimeError(f"a size cannot be negative, but global_shape is {list(self._shape)}")
        if self._shape is not None and not mesh.size and self._shape != local.shape:
            raise RuntimeError(
                f"with an empty mesh the tensor is whole, but its shape {list(local.shape)} is not {list(self._shape)}"
            )

    @property
    def local(self) -> torch.Tensor:
        return self._local

    @property
    def global_shape(self) -> torch.Size | None:
        return None if self._shape is None else torch.Size(self._shape)

    def set_axis_is_sharded_on(self, axis: int, parallel_type: ParallelType) -> None:
        """Declares that the dim `axis` is sharded along this dim of the mesh."""
        along = mesh_axis(self.mesh, parallel_type)
        dim = as_dim(axis, self._local.dim() if self._shape is None else len(self._shape))
        if along is None:
            raise RuntimeError(f"{self.mesh} has no dim {parallel_type.name}")
        if (old := self.axis_sharded_on(parallel_type)) not in (-1, dim):
            raise RuntimeError(f"dim {old} is already sharded on {parallel_type.name}")
        self._sharding = self._sharding.placed([along], Shard(dim))

    def _spec(self) -> ArgumentSpec | None:
        return ArgumentSpec(self._sharding, self._shape, is_exact=False) if self.mesh.size else None

    def __repr__(self) -> str:
        return f"DistributedTensor({list(self._local.shape)} on this rank, {self._sharding})"
