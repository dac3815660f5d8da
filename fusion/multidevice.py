"""Meshes, and tensors that are sharded over them. The names are nvFuser's."""

from fusion.frontend.multidevice.communicator import Communicator
from fusion.frontend.multidevice.entry_points import (
    MultiDeviceExecutor,
    MultiDeviceExecutorParams,
    execute_with_dtensors,
)
from fusion.frontend.multidevice.meshes import DeviceMesh
from fusion.frontend.multidevice.shards import shard_tensor
from fusion.frontend.multidevice.tensors import DistributedTensor, Sharding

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
