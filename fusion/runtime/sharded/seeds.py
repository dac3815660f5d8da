"""Gives all ranks the first one's random seed, so that replicas draw the same numbers however each was seeded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fusion.distributed.partition import Partition
from fusion.ir.tensor import Random
from fusion.runtime.launcher import Launcher
from fusion.runtime.seeding import seeded


def has_replicated_draws(partition: Partition) -> bool:
    """Shards need not agree on a seed: each takes other positions of the same stream."""
    strategies = partition.propagation.strategies
    drawn = (each.result for x, each in strategies.items() if isinstance(x, Random) and x.draw is not None)
    return any(not each.shards or len(each.shards) < each.mesh.ndim for each in drawn)


def with_seed(run: Launcher, draws: int, device: torch.device, group: dist.ProcessGroup | None) -> Launcher:
    """`group` carries CPU tensors, so that no GPU has to be waited for."""

    def run_with_one_seed(arguments: Sequence[Any]) -> list[torch.Tensor]:
        *given, seed, offset, device_offset, device_seed = arguments
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a sharded definition that draws from torch's generator cannot be in a CUDA graph")
        state = [seed - (seed >> 63 << 64), offset]
        if group is not None:
            shared = torch.tensor(state, device="cpu")
            dist.broadcast(shared, group=group, group_src=0)
            state = shared.tolist()
        return run((*given, *state, device_offset, device_seed))

    return seeded(run_with_one_seed, draws, device)
