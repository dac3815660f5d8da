"""This process among the others: its rank, the default process group, and the smaller groups."""

from __future__ import annotations

import atexit
import hashlib
import os
import weakref
from typing import NamedTuple

import torch
import torch.distributed as dist

from fusion.runtime.sharded import internals

_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
)


class Position(NamedTuple):
    """This process's rank and the number of ranks, in the whole job and on this machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def position() -> Position:
    """The position, from the default process group if there is one, and else from the launcher. It starts nothing."""
    names = next((each for each in _LAUNCHERS if each[0] in os.environ and each[1] in os.environ), None)
    if dist.is_available() and dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    else:
        rank, size = (_number(names[0], 0), _number(names[1], 1)) if names else (0, 1)
    if not 0 <= rank < size:
        raise RuntimeError(f"the environment makes this process rank {rank} of {size}")
    local = (_number(names[2], rank), _number(names[3], size)) if names else (rank, size)
    return Position(rank, size, *local)


def _number(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise RuntimeError(f"the environment variable {name} must be a number, but is {text!r}")
    return int(text)


class World:
    """One default process group, and the smaller groups that were made from it."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.is_fake = dist.get_backend() == "fake"
        self._groups: dict[tuple[tuple[int, ...], str], dist.ProcessGroup] = {}

    def group(self, ranks: tuple[int, ...], backend: str | None = None) -> dist.ProcessGroup:
        """The group of these ranks, in this order. If it is new, this waits for them."""
        if backend is None and ranks == tuple(range(self.size)):
            return default_group()
        key = ranks, backend or dist.get_backend_config()
        if key not in self._groups:
            self._groups[key] = internals.new_group(ranks, f"fusion-{digest(key)}", key[1])
        return self._groups[key]

    def adopt(self, group: dist.ProcessGroup) -> None:
        """Registers a group of the caller's, so that `group` does not make another just like it."""
        self._groups.setdefault((tuple(dist.get_process_group_ranks(group)), dist.get_backend_config(group)), group)


_worlds: weakref.WeakKeyDictionary[dist.ProcessGroup, World] = weakref.WeakKeyDictionary()


def world() -> World:
    """The current `World`. This starts the default process group if there is none."""
    if not dist.is_available():
        raise RuntimeError("this build of torch has no torch.distributed, which sharded tensors need")
    if not dist.is_initialized():
        _start(position())
    group = default_group()
    return _worlds.get(group) or _worlds.setdefault(group, World())


def default_group() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def backend_for(device: str, group: dist.ProcessGroup) -> str | None:
    """The name of the group's back end for this type of device, such as "nccl", or None if it has none."""
    config = dist.get_backend_config(group)
    return next((each.partition(":")[2] for each in config.split(",") if each.startswith(f"{device}:")), None)


def digest(value: object) -> str:
    """A short hash of the value's `repr`, which is the same in every process."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _start(at: Position) -> None:
    # NCCL refuses two ranks on one GPU. A launcher that gives each rank a GPU of its own shows it only that one.
    gpus = torch.cuda.device_count() if dist.is_nccl_available() else 0
    has_own_gpu = gpus >= at.local_size or (gpus == 1 and "SLURM_GPUS_PER_TASK" in os.environ)
    if has_own_gpu:
        torch.cuda.set_device(at.local_rank % gpus)
    backend = "cpu:gloo,cuda:nccl" if has_own_gpu else "gloo"
    if at.size == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    else:
        dist.init_process_group(backend, _rendezvous(), rank=at.rank, world_size=at.size)
    atexit.register(_stop, weakref.ref(default_group()))


def _rendezvous() -> str:
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        return "env://"
    return f"tcp://{os.environ.get('NVFUSER_MASTER_ADDR', 'localhost')}:{_number('NVFUSER_MASTER_PORT', 29542)}"


def _stop(started: weakref.ref[dist.ProcessGroup]) -> None:
    if dist.is_initialized() and default_group() is started():
        dist.destroy_process_group()
