"""One ATen graph, from import to the function that runs it."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.failures import Failures
from fusion.frontend.dynamo.importing.importer import Imported
from fusion.frontend.dynamo.importing.roundings import skip_roundings
from fusion.frontend.dynamo.importing.unrolling import unroll_short_sums
from fusion.frontend.dynamo.internals import unset_fake_temporarily
from fusion.frontend.dynamo.nodes import base, example
from fusion.frontend.dynamo.options import Options
from fusion.frontend.dynamo.passes.draws import name_draws
from fusion.frontend.dynamo.passes.pinning import mark_pinned
from fusion.frontend.dynamo.regions.cutting import Region
from fusion.frontend.dynamo.regions.donating import donate
from fusion.frontend.dynamo.regions.offers import likely_offers, offer_matmuls
from fusion.frontend.dynamo.regions.placement import place
from fusion.frontend.dynamo.regions.roots import Roots
from fusion.frontend.dynamo.regions.steady import mark_steady
from fusion.frontend.dynamo.running.control_flow import Subgraph
from fusion.frontend.dynamo.running.wrapper import Wrapper
from fusion.ir import Graph, Scalar, Tensor
from fusion.ir.binding import is_host_scalar
from fusion.ir.passes.reproducible import make_reproducible
from fusion.ir.passes.verify import verify
from fusion.ir.tensor import Input, Operand
from fusion.runtime import Builds, Executor, PlanStore
from fusion.runtime.autotuning.verdicts import threads_on
from fusion.runtime.progress import progress


@dataclass(frozen=True)
class KnownRegions:
    """What has been made for each distinct region. The variants of a backward graph share it."""

    executors: dict[Hashable, Executor] = field(default_factory=dict)
    answers: dict[Hashable, dict[tuple[int, ...], str]] = field(default_factory=dict)
    """The matmuls that each executor leaves to a library, for each set of layouts."""
    sharing: dict[Hashable, bool] = field(default_factory=dict)
    """Whether each executor runs sibling matmuls in one launch, for each set of layouts."""


def _with_precision(graph: Graph, options: Options) -> Graph:
    """A region's graph with the roundings and the sums that it will run."""
    return make_reproducible(graph) if options.batch_invariant else skip_roundings(unroll_short_sums(graph))


class CompiledGraph:
    """An ATen graph, cut into calls and regions. Equal regions share an executor, and so are planned once."""

    def __init__(
        self,
        graph: fx.Graph,
        options: Options,
        failures: Failures,
        subgraphs: Mapping[fx.GraphModule, CompiledGraph],
        *,
        is_backward: bool = False,
        is_body: bool = False,
        known: KnownRegions | None = None,
    ) -> None:
        self.subgraphs = subgraphs
        """The compiled form of each subgraph that the graph's higher-order ops run."""
        name_draws(graph)
        mark_pinned(graph)
        self.imported = Imported(graph, options, failures.importing, is_backward=is_backward)
        self._options, self._failures, self._roots = options, failures, Roots(self.imported)
        known = known or KnownRegions()
        self._executors, self._answers, self._sharing = known.executors, known.answers, known.sharing
        if options.autotune:
            self._compile_candidates(likely_offers(self._roots), only_matmuls=True)
        taken = offer_matmuls(self._roots, self._left_to_library, self.shares_a_launch)
        regions = donate(self._roots, list(place(self._roots, taken)))
        regions = mark_steady(self.imported, regions, is_guarded=not (is_backward or is_body))
        self.regions = {region: self._executor(region) for region in regions}

    def overwritten_arguments(self) -> list[int]:
        """The positions of the graph's arguments that have been donated to a region."""
        inputs = self.imported.inputs
        donated = {base(inputs[x]) for region in self.regions for x in region.donated if isinstance(x, Input)}
        return [n for n, node in enumerate(self.imported.graph.find_nodes(op="placeholder")) if node in donated]

    @functools.cached_property
    def wrapper(self) -> Wrapper:
        """The script that runs the calls and the regions in order."""
        subgraphs = {module: Subgraph(each.wrapper.function()) for module, each in self.subgraphs.items()}
        return Wrapper(self.imported, self.regions, subgraphs)

    def prepare(self, builds: Builds) -> None:
        """Plans each distinct region for the sizes that were traced, while the kernels of earlier ones compile."""
        if self._options.autotune:
            self._compile_candidates(self.regions, only_matmuls=False)
        for executor, examples in self._distinct(self.regions):
            executor.prepare(examples, self.imported.device, builds)
        for each in self.subgraphs.values():
            each.prepare(builds)

    def cycles(self) -> float:
        """The estimated time of the regions on a GPU, at the sizes that were traced."""
        with unset_fake_temporarily():
            return sum(each.cycles(self.examples(x), self.imported.device) for x, each in self.regions.items())

    def examples(self, region: Region) -> list[Any]:
        """Arguments for the region that have the traced sizes and layouts, and no memory."""
        return [self.imported.sizes.typical(x) if isinstance(x, Scalar) else self._example(x) for x in region.arguments]

    def _distinct(self, regions: Iterable[Region]) -> Iterator[tuple[Executor, list[Any]]]:
        """The executor and the examples of each region that differs from those before it, in its graph or layouts."""
        seen = set()
        for region in regions:
            executor, layouts = self._executor(region), tuple(map(self._layout, region.arguments))
            if (executor, layouts) not in seen:
                seen.add((executor, layouts))
                yield executor, self.examples(region)

    def _compile_candidates(self, regions: Iterable[Region], *, only_matmuls: bool) -> None:
        """Compiles for all the regions' races at once. Region by region, most cores would be idle."""
        builds = Builds()
        with progress(lambda: f"tuning: {builds}"), unset_fake_temporarily():
            for executor, examples in self._distinct(regions):
                executor.look_ahead(examples, self.imported.device, builds, only_matmuls=only_matmuls)
            builds.wait()

    def _executor(self, region: Region) -> Executor:
        if (key := region.key) not in self._executors:
            options = self._options
            graph = verify(_with_precision(region.graph, options))
            tuned_for = [threads_on(self.imported.device)] if options.autotune else []
            self._executors[key] = Executor(
                graph,
                options.backend,
                arch=options.arch,
                batch_invariant=options.batch_invariant,
                few_kernels=True,
                matmul=options.matmul,
                autotune=options.autotune,
                on_failure=self._failures.building,
                plans=PlanStore.of(graph, options, *tuned_for),
            )
        return self._executors[key]

    def _left_to_library(self, region: Region) -> dict[Input, str]:
        """The region's matmuls that the segmenter leaves to a library at the traced sizes, each with its reason."""
        executor = self._executor(region)
        if (key := (executor, *map(self._layout, region.arguments))) not in self._answers:
            with unset_fake_temporarily():
                self._answers[key] = executor.library_calls(self.examples(region), self.imported.device)
        reasons = {tuple(region.arguments[n] for n in inputs): why for inputs, why in self._answers[key].items()}
        forms = self.imported.matmuls
        return {x: reasons[forms[x].operands] for x in region.matmuls if forms[x].operands in reasons}

    def shares_a_launch(self, region: Region) -> bool:
        """Whether some of the region's matmuls run side by side in one launch, at the traced sizes."""
        executor = self._executor(region)
        if (key := (executor, *map(self._layout, region.arguments))) not in self._sharing:
            with unset_fake_temporarily():
                self._sharing[key] = executor.joins_siblings(self.examples(region), self.imported.device)
        return self._sharing[key]

    def _layout(self, x: Operand) -> Hashable:
        return None if isinstance(x, Scalar) else self._traced(x) if isinstance(x, Input) else self._roots.orders[x]

    def _traced(self, x: Input) -> tuple[tuple[int, ...], int]:
        """The strides and the storage offset that an input had in tracing."""
        fake, hint = example(self.imported.inputs[x]), self.imported.sizes.hint
        strides, offset = tuple(map(hint, fake.stride())), hint(fake.storage_offset())
        return ((*(2 * each for each in strides), 1), 2 * offset) if fake.is_complex() else (strides, offset)

    def _example(self, x: Tensor) -> torch.Tensor:
        shape, dtype = self.imported.sizes.typical.all(x.shape), x.dtype.torch_dtype
        if not isinstance(x, Input):
            return torch.empty_permuted(
                shape, self._roots.orders[x] or tuple(range(x.rank)), dtype=dtype, device="meta"
            )
        if not x.rank and is_host_scalar(example(self.imported.inputs[x])):
            return torch.ones((), dtype=dtype, device="cpu")
        return torch.empty(0, dtype=dtype, device="meta").as_strided(shape, *self._traced(x))
