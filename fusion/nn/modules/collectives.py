"""The collectives, as operations. Each runs by itself, between two fusion groups."""

from __future__ import annotations

from collections.abc import Sequence

import torch.distributed as dist

from fusion.nn.modules.base import BasicOperation
from fusion.nn.modules.parts import Part
from fusion.nn.parallel import Collectives, group_size


class _Collective(BasicOperation):
    def __init__(self, process_group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        self.process_group, self.process_group_size = process_group, group_size(type(self).__name__, process_group)


class AllReduce(_Collective):
    """Sums over the ranks. All ranks then hold the same result, so its gradient passes through unchanged.

    As in Transformer Engine, `reduce_in_backward` changes nothing.
    """

    def __init__(self, process_group: dist.ProcessGroup | None = None, reduce_in_backward: bool = True) -> None:
        super().__init__(process_group)

    def parts(self) -> Sequence[Part]:
        return [Collectives(self.process_group, sequence_parallel=False, name="AllReduce").reduce]


class AllGather(_Collective):
    """Concatenates the ranks' inputs along dim 0. Its backward pass is a reduce-scatter."""

    def parts(self) -> Sequence[Part]:
        return [Collectives(self.process_group, sequence_parallel=True, name="AllGather").replicate]


class ReduceScatter(_Collective):
    """Sums over the ranks, and gives each its share of dim 0. Its backward pass is an all-gather."""

    def parts(self) -> Sequence[Part]:
        return [Collectives(self.process_group, sequence_parallel=True, name="ReduceScatter").reduce]
