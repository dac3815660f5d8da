"""The ways to run a sharded definition other than `execute`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from fusion.distributed.mesh import EVERYWHERE, Mesh
from fusion.frontend.builder.definition import FusionDefinition
from fusion.frontend.builder.execution.executors import FusionExecutorCache
from fusion.frontend.builder.execution.options import flatten
from fusion.frontend.builder.fusions import Fusion
from fusion.frontend.builder.literals import wrong_type
from fusion.frontend.builder.multidevice.communicator import CommunicatorBackend
from fusion.frontend.builder.multidevice.dtensors import as_dtensor, is_dtensor, mesh_of
from fusion.frontend.builder.multidevice.meshes import public_mesh


def execute_with_dtensors(fd: FusionDefinition, in_dtensors: Iterable[Any]) -> list[Any]:
    """Runs on the local shards, and returns DTensors.

    An input that the definition does not annotate is sharded as its DTensor is. A plain tensor is whole on every rank.
    """
    if not isinstance(fd, FusionDefinition):
        raise wrong_type("fd", "a FusionDefinition", fd)
    inputs = flatten(in_dtensors)
    theirs = list(dict.fromkeys(x.device_mesh for x in inputs if is_dtensor(x)))
    if not theirs:
        raise RuntimeError("none of the inputs is a DTensor; call execute instead")
    if len(names := {each.mesh_dim_names for each in theirs}) > 1:
        raise AssertionError(f"the inputs' meshes must name their dims alike, but have {sorted(names, key=str)}")
    cache = fd._cache_to_run("execute")
    results, output_specs = cache._sharded.run_with_specs(inputs, None, cache._settings.matmul)
    meshes = {EVERYWHERE: theirs[0]} | {mesh_of(each): each for each in theirs}
    return [as_dtensor(x, spec, _device_mesh(spec.sharding.mesh, meshes)) for x, spec in zip(results, output_specs)]


def _device_mesh(mesh: Mesh, known: dict[Mesh, Any]) -> Any:
    if mesh not in known:
        # Making one would need every rank of the world.
        raise RuntimeError(f"an output is on {public_mesh(mesh)}, which is no input's mesh; call execute instead")
    return known[mesh]


@dataclass
class MultiDeviceExecutorParams:
    """Accepted so that nvFuser's programs run. `torch.distributed` decides all of these."""

    backend_type: CommunicatorBackend = CommunicatorBackend.nccl
    use_allocation_cache: bool = False
    number_of_streams: int = 4


class MultiDeviceExecutor:
    """Runs a sharded `Fusion` on this rank's shards."""

    def __init__(self, fusion: Fusion, params: MultiDeviceExecutorParams | None = None) -> None:
        self._cache = FusionExecutorCache(fusion)

    def run(self, args: Iterable[Any]) -> list[torch.Tensor]:
        return self._cache.execute(args)
