"""Runs a recording on sharded tensors, whether its annotations or its arguments say how they lie."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fusion import runtime
from fusion.distributed.sharding import LocalSpec
from fusion.frontend.builder.execution.packing import Packing
from fusion.frontend.builder.multidevice.annotations import is_sharded, read_annotations
from fusion.frontend.builder.multidevice.dtensors import as_given, is_dtensor
from fusion.frontend.builder.multidevice.tensors import DistributedTensor
from fusion.frontend.builder.recording import Recording
from fusion.ir import Graph, Kind
from fusion.ir.evaluate import Evaluator
from fusion.runtime.sharded.calls import ArgumentSpec
from fusion.runtime.sharded.executor import ShardedExecutor
from fusion.scheduler.schedule.nest import ScheduleError


def is_distributed(x: object) -> bool:
    return isinstance(x, DistributedTensor) or is_dtensor(x)


def plain_tensors(arguments: Sequence[Any]) -> list[Any]:
    """For a call with no mesh, in which a `DistributedTensor` can only have an empty one."""
    return [x.local if isinstance(x, DistributedTensor) else x for x in arguments]


class ShardedRunner:
    def __init__(self, recording: Recording, graph: Graph, packing: Packing | None, *, by_hand: bool) -> None:
        self._recording, self._graph, self._packing, self._by_hand = recording, graph, packing, by_hand
        self._is_annotated = is_sharded(recording)
        self.is_likely = self._is_annotated
        """Whether calls should be asked if they are sharded. Otherwise one shows by failing as a plain call."""
        self.shares: Sequence[LocalSpec] = ()
        """Those of the latest call's results."""
        self._executors: dict[str, ShardedExecutor] = {}
        if self._is_annotated:
            self._expect_automatic()

    def takes(self, arguments: Sequence[Any]) -> bool:
        on_mesh = (x.mesh.size if isinstance(x, DistributedTensor) else is_dtensor(x) for x in arguments)
        return self._is_annotated or any(on_mesh)

    def run(self, arguments: Sequence[Any], device: torch.device | None, matmul: str) -> list[torch.Tensor]:
        return self.run_for_shares(arguments, device, matmul)[0]

    def run_for_shares(
        self, arguments: Sequence[Any], device: torch.device | None, matmul: str
    ) -> tuple[list[torch.Tensor], Sequence[LocalSpec]]:
        self.is_likely = True
        executor = self._executor(matmul)
        try:
            local, given = self._taken_apart(arguments)
        except Exception as error:
            executor.withdraw(error)
            raise
        results, shares = executor.run(local, given, device)
        if self._packing is not None:
            results, shares = self._unpacked(self._packing, results, shares)
        self.shares = shares
        return results, shares

    def _unpacked(
        self, packing: Packing, results: list[torch.Tensor], shares: tuple[LocalSpec, ...]
    ) -> tuple[list[torch.Tensor], tuple[LocalSpec, ...]]:
        # A complex tensor is pairs along one more dim, which a rank outside its mesh has yet to be given.
        is_paired = [x._dtype.kind is Kind.COMPLEX for x in self._recording.returned]
        results = [
            x.view(0, 2) if paired and x.dim() == 1 and not len(x) else x for x, paired in zip(results, is_paired)
        ]
        shares = tuple(replace(x, shape=x.shape[:-1]) if paired else x for x, paired in zip(shares, is_paired))
        return packing.results(results), shares

    def explain(self, arguments: Sequence[Any], device: torch.device | None, backend: str | None) -> runtime.Report:
        return self._executor(self._recording.settings.matmul).explain(*self._taken_apart(arguments), device, backend)

    def sizes(self, arguments: Sequence[Any]) -> Evaluator:
        """The global ones."""
        return self._executor(self._recording.settings.matmul).sizes(*self._taken_apart(arguments))

    def _expect_automatic(self) -> None:
        if self._by_hand:
            raise ScheduleError(
                "a kernel that is scheduled by hand runs on one device: a mesh, mesh_x, mesh_y and mesh_z need execute"
            )

    def _executor(self, matmul: str) -> ShardedExecutor:
        if matmul not in self._executors:
            settings, annotations = self._recording.settings, read_annotations(self._recording, self._graph)
            self._expect_automatic()
            if settings.batch_invariant:
                raise RuntimeError("batch_invariant cannot be promised for sharded tensors")
            make = functools.partial(runtime.Executor, matmul=matmul)
            self._executors.setdefault(matmul, ShardedExecutor(self._graph, annotations, settings.backend, make))
        return self._executors[matmul]

    def _taken_apart(self, arguments: Sequence[Any]) -> tuple[list[Any], list[ArgumentSpec | None]]:
        pairs = [*map(_taken_apart, arguments)]
        local, given = [x for x, _ in pairs], [each for _, each in pairs]
        if self._packing is not None:
            local = self._packing.arguments(local)
            given += [None] * (len(local) - len(given))
        return local, given


def _taken_apart(x: Any) -> tuple[Any, ArgumentSpec | None]:
    if not is_distributed(x):
        return x, None
    local, given = (x.local, x._given()) if isinstance(x, DistributedTensor) else as_given(x)
    if given is not None and given.shape is not None and local.is_complex():
        given = given._replace(shape=(*given.shape, 2))
    return local, given
