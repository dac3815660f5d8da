"""Meshes, and tensors that are sharded over them. The names are nvFuser's."""

from fusion.frontend.builder.multidevice.communicator import Communicator
from fusion.frontend.builder.multidevice.entry_points import (
    MultiDeviceExecutor,
    MultiDeviceExecutorParams,
    execute_with_dtensors,
)
from fusion.frontend.builder.multidevice.meshes import DeviceMesh
from fusion.frontend.builder.multidevice.shards import shard_tensor
from fusion.frontend.builder.multidevice.tensors import DistributedTensor, Sharding

__all__ = [
    "Communicator",
    "DeviceMesh",
    "DistributedTensor",
    "MultiDeviceExecutor",
    "MultiDeviceExecutorParams",
    "Sharding",
    "execute_with_dtensors",
    "shard_tensor",
]
