"""`Communicator`: this process's place among the ranks."""

from __future__ import annotations

import enum
import functools

import torch.distributed as dist

from fusion.runtime.sharded.world import position, world


class CommunicatorBackend(enum.Enum):
    """nvFuser's communication back ends. `MultiDeviceExecutorParams` accepts one, and ignores it."""

    nccl = enum.auto()
    ucc = enum.auto()
    cuda = enum.auto()


class Communicator:
    """A view of `torch.distributed`'s default process group."""

    @staticmethod
    def instance() -> Communicator:
        """Starts that group if there is none, from the variables of Open MPI, torchrun or Slurm."""
        world()
        return _only()

    def size(self) -> int:
        return position().size

    def rank(self) -> int:
        return position().rank

    def local_size(self) -> int:
        """The number of ranks on this machine."""
        return position().local_size

    def local_rank(self) -> int:
        return position().local_rank

    def barrier(self) -> None:
        world()
        dist.barrier()


_only = functools.cache(Communicator)
