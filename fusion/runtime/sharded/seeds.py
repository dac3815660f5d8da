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
    """True if some random tensor is replicated. Shards need no common seed, as they draw at different positions."""
    strategies = partition.propagation.strategies
    drawn = (each.result for x, each in strategies.items() if isinstance(x, Random) and x.draw is not None)
    return any(not each.shards or len(each.shards) < each.mesh.ndim for each in drawn)


def with_seed(run: Launcher, draws: int, device: torch.device, group: dist.ProcessGroup | None) -> Launcher:
    """Wraps a launcher so that it draws from torch's generator, and with a `group`, takes the first rank's state.

    The group must carry CPU tensors, so that the broadcast waits for no GPU.
    """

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
