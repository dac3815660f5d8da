"""One ATen graph, from import to the function that runs it."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.failures import Failures
from fusion.frontend.dynamo.importing.importer import Imported
from fusion.frontend.dynamo.importing.roundings import skip_roundings
from fusion.frontend.dynamo.importing.unrolling import unroll_short_sums
from fusion.frontend.dynamo.nodes import example
from fusion.frontend.dynamo.options import Options
from fusion.frontend.dynamo.passes.draws import name_draws
from fusion.frontend.dynamo.passes.pinning import mark_pinned
from fusion.frontend.dynamo.regions.cutting import Region, find_regions
from fusion.frontend.dynamo.running.wrapper import Wrapper
from fusion.ir import Scalar, Tensor
from fusion.ir.binding import is_host_scalar
from fusion.ir.passes.verify import verify
from fusion.ir.tensor import Input, Operand
from fusion.runtime import Builds, Executor


class CompiledGraph:
    def __init__(self, graph: fx.Graph, options: Options, failures: Failures, *, is_backward: bool = False) -> None:
        name_draws(graph)
        mark_pinned(graph)
        self.imported = Imported(graph, options, failures.importing, is_backward=is_backward)
        self.regions: dict[Region, Executor] = {}
        self._orders: dict[Tensor, tuple[int, ...] | None] = {}
        distinct: dict[Hashable, Executor] = {}
        for region in find_regions(self.imported):
            if (key := region.key) not in distinct:
                simpler = verify(skip_roundings(unroll_short_sums(region.graph)))
                distinct[key] = Executor(
                    simpler, options.backend, few_kernels=True, matmul=options.matmul, on_failure=failures.building
                )
            self.regions[region] = distinct[key]
            self._orders.update(region.results)

    @functools.cached_property
    def wrapper(self) -> Wrapper:
        return Wrapper(self.imported, {region: executor.run for region, executor in self.regions.items()})

    def prepare(self, builds: Builds) -> None:
        """Plans each distinct region for the sizes that were traced, while the kernels of earlier ones compile."""
        seen = set()
        for region, executor in self.regions.items():
            layouts = tuple(map(self._layout, region.arguments))
            if (executor, layouts) not in seen:
                seen.add((executor, layouts))
                executor.prepare(self.examples(region), self.imported.device, builds)

    def examples(self, region: Region) -> list[Any]:
        """Arguments with the sizes and layouts that are expected, and no memory."""
        return [self.imported.sizes.typical(x) if isinstance(x, Scalar) else self._example(x) for x in region.arguments]

    def _layout(self, x: Operand) -> Hashable:
        return None if isinstance(x, Scalar) else self._traced(x) if isinstance(x, Input) else self._orders[x]

    def _traced(self, x: Input) -> tuple[tuple[int, ...], int]:
        """The strides and the offset that it had."""
        fake, hint = example(self.imported.inputs[x]), self.imported.sizes.hint
        return tuple(map(hint, fake.stride())), hint(fake.storage_offset())

    def _example(self, x: Tensor) -> torch.Tensor:
        shape, dtype = self.imported.sizes.typical.all(x.shape), x.dtype.torch_dtype
        if not isinstance(x, Input):
            return torch.empty_permuted(shape, self._orders[x] or tuple(range(x.rank)), dtype=dtype, device="meta")
        if is_host_scalar(example(self.imported.inputs[x])):
            return torch.ones((), dtype=dtype, device="cpu")
        return torch.empty(0, dtype=dtype, device="meta").as_strided(shape, *self._traced(x))
