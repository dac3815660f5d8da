"""Runs a recording on sharded tensors, whose shardings come from its annotations or from its arguments."""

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
from fusion.frontend.builder.multidevice.dtensors import is_dtensor, local_and_spec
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
    """Unwraps each `DistributedTensor` in a call that is not sharded, where it can only have an empty mesh."""
    return [x.local if isinstance(x, DistributedTensor) else x for x in arguments]


class ShardedRunner:
    """Runs the sharded calls of one program, with a `ShardedExecutor` for each `matmul` setting."""

    def __init__(self, recording: Recording, graph: Graph, packing: Packing | None, *, is_manual: bool) -> None:
        self._recording, self._graph, self._packing, self._manual = recording, graph, packing, is_manual
        self._is_annotated = is_sharded(recording)
        self.may_be_sharded = self._is_annotated
        """True if each call should be checked for sharded arguments.

        Until then a call takes the fast path, and is checked only if that fails.
        """
        self.output_specs: Sequence[LocalSpec] = ()
        """How each result of the latest call is sharded."""
        self._executors: dict[str, ShardedExecutor] = {}
        if self._is_annotated:
            self._expect_automatic()

    def takes(self, arguments: Sequence[Any]) -> bool:
        """True if a call with these arguments is sharded."""
        on_mesh = (x.mesh.size if isinstance(x, DistributedTensor) else is_dtensor(x) for x in arguments)
        return self._is_annotated or any(on_mesh)

    def run(self, arguments: Sequence[Any], device: torch.device | None, matmul: str) -> list[torch.Tensor]:
        return self.run_with_specs(arguments, device, matmul)[0]

    def run_with_specs(
        self, arguments: Sequence[Any], device: torch.device | None, matmul: str
    ) -> tuple[list[torch.Tensor], Sequence[LocalSpec]]:
        self.may_be_sharded = True
        executor = self._executor(matmul)
        try:
            local, specs = self._split_arguments(arguments)
        except Exception as error:
            executor.withdraw(error)
            raise
        results, output_specs = executor.run(local, specs, device)
        if self._packing is not None:
            results, output_specs = self._unpacked(self._packing, results, output_specs)
        self.output_specs = output_specs
        return results, output_specs

    def _unpacked(
        self, packing: Packing, results: list[torch.Tensor], output_specs: tuple[LocalSpec, ...]
    ) -> tuple[list[torch.Tensor], tuple[LocalSpec, ...]]:
        # A complex tensor is pairs along one more dim, which a rank outside its mesh has yet to be given.
        is_paired = [x._dtype.kind is Kind.COMPLEX for x in self._recording.returned]
        results = [
            x.view(0, 2) if paired and x.dim() == 1 and not len(x) else x for x, paired in zip(results, is_paired)
        ]
        output_specs = tuple(
            replace(x, shape=x.shape[:-1]) if paired else x for x, paired in zip(output_specs, is_paired)
        )
        return packing.results(results), output_specs

    def explain(self, arguments: Sequence[Any], device: torch.device | None, backend: str | None) -> runtime.Report:
        return self._executor(self._recording.settings.matmul).explain(
            *self._split_arguments(arguments), device, backend
        )

    def sizes(self, arguments: Sequence[Any]) -> Evaluator:
        """The global sizes of a call."""
        return self._executor(self._recording.settings.matmul).sizes(*self._split_arguments(arguments))

    def _expect_automatic(self) -> None:
        if self._manual:
            raise ScheduleError(
                "a kernel that is scheduled by hand runs on one device: a mesh, mesh_x, mesh_y and mesh_z need execute"
            )

    def _executor(self, matmul: str) -> ShardedExecutor:
        if matmul not in self._executors:
            settings, annotations = self._recording.settings, read_annotations(self._recording, self._graph)
            self._expect_automatic()
            if settings.batch_invariant:
                raise RuntimeError("batch_invariant cannot be promised for sharded tensors")
            make = functools.partial(runtime.Executor, matmul=matmul, autotune=settings.autotune, arch=settings.arch)
            self._executors.setdefault(matmul, ShardedExecutor(self._graph, annotations, settings.backend, make))
        return self._executors[matmul]

    def _split_arguments(self, arguments: Sequence[Any]) -> tuple[list[Any], list[ArgumentSpec | None]]:
        """Each argument's local value, and its sharding if it carries one."""
        pairs = [*map(_split_argument, arguments)]
        local, specs = [x for x, _ in pairs], [each for _, each in pairs]
        if self._packing is not None:
            local = self._packing.arguments(local)
            specs += [None] * (len(local) - len(specs))
        return local, specs


def _split_argument(x: Any) -> tuple[Any, ArgumentSpec | None]:
    if not is_distributed(x):
        return x, None
    local, spec = (x.local, x._spec()) if isinstance(x, DistributedTensor) else local_and_spec(x)
    if spec is not None and spec.shape is not None and local.is_complex():
        spec = spec._replace(shape=(*spec.shape, 2))
    return local, spec
