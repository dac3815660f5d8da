"""The parts of `torch.distributed` that are private, or whose names differ between versions."""

from __future__ import annotations

import datetime
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist


def collective(name: str, before_2_13: str) -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(dist, name if hasattr(dist, name) else before_2_13)
    return function


def timeout(group: Any) -> datetime.timedelta:
    """The timeout that the group was started with."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    found: datetime.timedelta = getattr(options, "_timeout", group.get_group_store().timeout)
    return found


def new_group(ranks: Sequence[int], name: str, backend: str) -> dist.ProcessGroup:
    """A group in the order of `ranks`, which only its members make.

    `dist.new_group` needs all ranks of the world, or else members that have all made equally many groups before.
    """
    c10d: Any = dist.distributed_c10d
    world = c10d._get_default_group()
    # With a bound device, NCCL would split the world's communicator, for which all ranks must call.
    device, world.bound_device_id = world.bound_device_id, None
    try:
        place, store = ranks.index(dist.get_rank()), c10d._get_default_store()
        group: dist.ProcessGroup = c10d._new_process_group_helper(
            len(ranks), place, list(ranks), dist.Backend(backend), store, name, timeout=timeout(world)
        )[0]
    finally:
        world.bound_device_id = device
    c10d._world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(ranks)}
    return group


def ranks_of_group(group: Any) -> tuple[int, ...]:
    """The ranks of a group as a traced graph has it: by its name, or as a stand-in object."""
    name = group if isinstance(group, str) else getattr(group, "real_obj", group).group_name
    c10d: Any = dist.distributed_c10d
    return tuple(dist.get_process_group_ranks(c10d._resolve_process_group(name)))


def strided_shard() -> Any:
    """DTensor's placement for a dim that is cut in blocks, as FSDP2 cuts a tensor-parallel weight."""
    return importlib.import_module("torch.distributed.tensor.placement_types")._StridedShard
