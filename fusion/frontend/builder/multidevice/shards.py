"""`shard_tensor`: cuts this rank's shard out of a whole tensor, as a handle's annotations describe."""

from __future__ import annotations

import torch

from fusion.frontend.builder.handles import TensorView
from fusion.frontend.builder.literals import wrong_type
from fusion.frontend.builder.multidevice.annotations import LoopDomain
from fusion.frontend.builder.multidevice.meshes import as_torch_tensor, local_shard
from fusion.ir.tensor import Input


def shard_tensor(tensor: torch.Tensor, tv: TensorView) -> torch.Tensor:
    """This rank's part of a global tensor, in memory of its own. A rank outside the mesh gets the first rank's."""
    shape = tuple(as_torch_tensor(tensor, "tensor").shape)
    if not isinstance(tv, TensorView):
        raise wrong_type("tv", "a TensorView", tv)
    if (mesh := tv._recording.meshes.get(tv)) is None:
        raise RuntimeError(f"{tv} has no mesh to be sharded on: call set_device_mesh first")
    declared = tv._stored.shape[: tv.ndim]
    if len(shape) != tv.ndim or any(
        extent.is_constant and extent.value != size for extent, size in zip(declared, shape)
    ):
        raise RuntimeError(f"the tensor has the shape {list(shape)}, which is not that of {tv}")
    order = [dim for dim in tv._stored.order if dim < tv.ndim] if isinstance(tv._stored, Input) else None
    return local_shard(tensor, LoopDomain.of(tv).sharding(mesh, shape), order)
