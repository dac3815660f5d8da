"""One rank's steps for one set of global shapes, and the loop that runs them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from fusion.distributed.partition import Partition
from fusion.distributed.transfers import Transfer
from fusion.ir import Graph, Scalar, Tensor
from fusion.ir.arithmetic import symbols
from fusion.ir.tensor import Operand
from fusion.runtime.executor import Executor
from fusion.runtime.sharded.collectives import Channel
from fusion.runtime.sharded.regions import region_graph
from fusion.runtime.sharded.timeline import Compute, Start, Timeline, Wait


@dataclass(frozen=True)
class Run:
    """The step that runs one region."""

    executor: Executor
    arguments: tuple[Operand, ...]
    results: tuple[Tensor, ...]


Step: TypeAlias = Run | Start | Wait


class RankProgram:
    """One rank's plan. `varying` has the symbols that have changed between calls, and other sizes are compiled in."""

    def __init__(
        self, partition: Partition, varying: Collection[Scalar], executor: Callable[[Graph], Executor]
    ) -> None:
        timeline, varies = Timeline(partition), _varying_sizes(partition, varying)
        self.inputs, self.returned, self.layouts = partition.inputs, timeline.returned, timeline.layouts
        self.transfers, self.notes = partition.transfers, partition.notes
        outputs = [(each, local) for each, local in zip(partition.graph.outputs, partition.outputs) if each.returned]
        self.specs = tuple(local.spec for _, local in outputs)
        self._dtypes = [each.value.dtype.torch_dtype for each, _ in outputs]

        def step(event: Compute | Start | Wait) -> Step:
            if not isinstance(event, Compute):
                return event
            graph, arguments = region_graph(event, varies)
            return Run(executor(graph), arguments, event.results)

        self.steps = list(map(step, timeline.events))
        used = [x for each in self.steps if isinstance(each, Run) for x in each.arguments if isinstance(x, Scalar)]
        self.numbers = {x: partition.sizes(x) for x in used if x not in self.inputs}
        last_use = {x: number for number, each in enumerate(self.steps) for x in _touched(each)}
        self._freed: list[list[Operand]] = [[] for _ in self.steps]
        for x in last_use.keys() - set(self.returned):
            self._freed[last_use[x]].append(x)

    def run(
        self, channels: Mapping[Transfer, Channel], device: torch.device, arguments: Sequence[Any]
    ) -> list[torch.Tensor]:
        held: dict[Any, Any] = {**self.numbers, **dict(zip(self.inputs, arguments)), None: None}
        for step, freed in zip(self.steps, self._freed):
            if isinstance(step, Run):
                held.update(zip(step.results, step.executor.run([held[x] for x in step.arguments], device)))
            elif isinstance(step, Start):
                held[step.transfer] = channels[step.transfer].start(held[step.transfer.source])
            else:
                held[step.transfer.result] = held.pop(step.transfer)()
            for x in freed:
                del held[x]
        return [
            torch.empty(0, dtype=dtype, device=device) if x is None else held[x]
            for x, dtype in zip(self.returned, self._dtypes)
        ]


def _touched(step: Step) -> Iterator[Operand]:
    if isinstance(step, Run):
        yield from (*step.arguments, *step.results)
    elif (x := step.transfer.source if isinstance(step, Start) else step.transfer.result) is not None:
        yield x


def _varying_sizes(partition: Partition, varying: Collection[Scalar]) -> Callable[[int], bool]:
    """A test of whether a local size should be a symbol. Either answer is correct, and a poor one costs a compile."""
    extents = partition.local_extents
    steady = [extent for extent in extents if not any(x in varying for x in symbols(extent))]
    if len(steady) == len(extents):
        return lambda _: False
    num_ranks = (size for each in partition.propagation.strategies.values() for size in each.result.mesh.shape)
    fixed = {0, 1, 2, *num_ranks, *(size for extent in steady for size in extents[extent])}
    return lambda size: size not in fixed
