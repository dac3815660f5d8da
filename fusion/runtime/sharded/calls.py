"""Finds the global shapes behind a rank's arguments, and checks its shards against them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from fusion.distributed.mesh import Mesh
from fusion.distributed.overlap import Overlap
from fusion.distributed.packing import extents
from fusion.distributed.sharding import PLAIN, LocalShape, LocalSpec, Sharding, Sizes
from fusion.ir import Graph, Output, Scalar, Tensor
from fusion.ir.binding import bind
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import without_generator
from fusion.ir.passes.specialize import Specializer
from fusion.ir.tensor import Input


class ArgumentSpec(NamedTuple):
    """The sharding and any global shape that an argument carries, as a DTensor or a `DistributedTensor` does."""

    sharding: Sharding
    shape: Sizes | None
    is_exact: bool = True
    """False if the argument names only the sharded dims. The definition then decides on their blocks."""


class Annotation(NamedTuple):
    """The sharding that a definition declares for a tensor."""

    outline: Sharding
    """The sharded dims without their blocks, whose number can depend on sizes."""
    sharding: Callable[[Evaluator], Sharding]


@dataclass(frozen=True)
class Annotations:
    """All that a definition declares: shardings, and the matmuls that overlap with their collectives."""

    tensors: Mapping[Tensor, Annotation] = field(default_factory=dict)
    overlaps: Callable[[Evaluator], Mapping[Tensor, Overlap]] = lambda _: {}


@dataclass(frozen=True)
class GlobalCall:
    """A call in terms of global tensors, which is the same on every rank."""

    sizes: Evaluator
    declared: Mapping[Tensor, Sharding]
    overlaps: Mapping[Tensor, Overlap]
    layout: tuple[object, ...]
    """All that the definition and the arguments say of sharding. Its `repr` is the same in any process."""
    shapes: tuple[object, ...]
    """The shape of each tensor, and the value of each scalar that a shape depends on."""


class CallReader:
    """Turns one rank's arguments into a `GlobalCall`."""

    def __init__(self, graph: Graph, annotations: Annotations) -> None:
        self._graph, self._annotations = without_generator(graph), annotations
        specializer = Specializer(self._graph)
        self._plainest, self.shaping = specializer.representative, specializer.shaping_inputs()
        self._inputs = specializer.inputs
        self._numbers = {x: number for number, x in enumerate(graph.nodes)}

    def meshes(self, given: Sequence[ArgumentSpec | None]) -> set[Mesh]:
        declared = {each.outline.mesh for each in self._annotations.tensors.values()}
        return declared | {each.sharding.mesh for each in given if each is not None}

    def read(self, arguments: Sequence[Any], given: Sequence[ArgumentSpec | None], rank: int) -> GlobalCall:
        """The global call behind these arguments. Raises `RuntimeError` if they are bad on this rank."""
        if len(arguments) != len(self._graph.inputs):
            bind(self._graph, arguments)
        outlines = {position: self._outline(position, given[position]) for position in self._inputs}
        held = {position for position, each in outlines.items() if each.mesh.coordinates(rank) is not None}
        # Outside its mesh an input is never read. It is looked at only if nothing else tells its shape.
        seen = held | {position for position in self._inputs if not (each := given[position]) or each.shape is None}
        self._check_locals(arguments, seen)
        shapes = self._global_shapes(arguments, given, outlines)
        whole = [_example(shapes[at]) if at in shapes else each for at, each in enumerate(arguments)]
        sizes = bind(replace(self._graph, outputs=()), whole, examples=True)

        declared = {x: each.sharding(sizes) for x, each in self._annotations.tensors.items()}
        for position, x in self._inputs.items():
            if (each := given[position]) is not None:
                _expect_fit(position, declared.setdefault(x, each.sharding), each, shapes[position])
            if position in held:
                _expect_local_shape(
                    position, LocalSpec(declared.get(x, PLAIN), shapes[position], rank), arguments[position]
                )

        overlaps = self._annotations.overlaps(sizes)
        layout = [(self._numbers[x], each.placements, each.mesh.shape, each.mesh.ranks) for x, each in declared.items()]
        cuts = sorted((self._numbers[x], each.dim, each.count) for x, each in overlaps.items())
        shaping = (shapes.get(at, each) for at, each in enumerate(arguments) if at in shapes or at in self.shaping)
        return GlobalCall(sizes, declared, overlaps, (*sorted(layout, key=lambda x: x[0]), *cuts), tuple(shaping))

    def _outline(self, position: int, given: ArgumentSpec | None) -> Sharding:
        annotation = self._annotations.tensors.get(self._inputs[position])
        return annotation.outline if annotation else given.sharding if given else PLAIN

    def _check_locals(self, arguments: Sequence[Any], seen: set[int]) -> None:
        """Checks the local tensors as `bind` would, except for their sizes."""
        checked, targets = list(arguments), {each.target for each in self._graph.outputs}
        local: dict[int, Input] = {}
        for position, x in self._inputs.items():
            given = arguments[position]
            if position not in seen:
                local[position] = Input((), (), x.dtype, ())
                checked[position] = torch.empty((), dtype=x.dtype.torch_dtype, device="cpu")
            elif isinstance(given, torch.Tensor) and not given.is_nested and given.dim() == x.rank:
                local[position] = replace(x, shape=extents(given.shape))
        inputs = tuple(local.get(position, x) for position, x in enumerate(self._graph.inputs))
        bind(Graph(inputs, tuple(Output(x, position) for position, x in local.items() if position in targets)), checked)

    def _global_shapes(
        self, arguments: Sequence[Any], given: Sequence[ArgumentSpec | None], outlines: Mapping[int, Sharding]
    ) -> dict[int, Sizes]:
        """Each input's global shape. Unless the definition or another input fixes a dim, its shards count as even."""
        told = {at: each.shape for at in self._inputs if (each := given[at]) and each.shape is not None}
        for position, shape in told.items():
            _expect_declared(position, self._inputs[position], shape)

        def dims(position: int) -> Iterator[tuple[Scalar, int, int]]:
            """For each dim: its simplest extent, the size that is seen, and the number of ranks that shard it."""
            outline = PLAIN if position in told else outlines[position]
            for dim, size in enumerate(told[position] if position in told else arguments[position].shape):
                num_ranks = math.prod(
                    outline.mesh.shape[axis] for axis, cut in outline.shards.items() if cut.dim == dim
                )
                extent = self._inputs[position].shape[dim]
                yield self._plainest.get(extent, extent), size, num_ranks

        known = {
            extent: size for position in self._inputs for extent, size, num_ranks in dims(position) if num_ranks == 1
        }

        def whole(extent: Scalar, size: int, num_ranks: int) -> int:
            return (
                size if num_ranks == 1 else extent.value if extent.is_constant else known.get(extent, size * num_ranks)
            )

        shapes = {position: tuple(whole(*each) for each in dims(position)) for position in self._inputs}
        for position, shape in shapes.items():
            _expect_declared(position, self._inputs[position], shape)
        return shapes


def _example(shape: Sizes) -> torch.Tensor:
    return torch.empty(shape, device="meta")


def _expect_declared(position: int, x: Input, shape: Sizes) -> None:
    if len(shape) != x.rank or any(extent.is_constant and extent.value != size for extent, size in zip(x.shape, shape)):
        declared = [extent.value if extent.is_constant else -1 for extent in x.shape]
        raise RuntimeError(f"input {position} has the global shape {list(shape)}, but {declared} was declared")


def _expect_fit(position: int, declared: Sharding, given: ArgumentSpec, shape: Sizes) -> None:
    if given.sharding != (declared if given.is_exact else declared.outline):
        raise RuntimeError(f"input {position} is sharded as {given.sharding}, but the definition has it as {declared}")
    left = LocalShape(shape)
    for placement, num_ranks in zip(declared.placements, declared.mesh.shape):
        if not left.fits(placement, num_ranks):
            raise RuntimeError(
                f"input {position} has the global shape {list(shape)}, which cannot be sharded as {declared}"
            )
        left = left.cut(placement, num_ranks)


def _expect_local_shape(position: int, spec: LocalSpec, local: torch.Tensor) -> None:
    if tuple(local.shape) != spec.sizes:
        raise RuntimeError(
            f"input {position} has the local shape {list(local.shape)}, but it must be {list(spec.sizes)}: "
            f"the global shape is {list(spec.shape)}, sharded as {spec.sharding}"
        )
