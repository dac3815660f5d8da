"""Cuts a region out as a graph of its own. The regions of repeated layers come out equal."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from fusion.frontend.dynamo.importing.importer import Imported
from fusion.frontend.dynamo.regions.roots import Roots
from fusion.ir import Graph, Output, Scalar, Tensor, primitives
from fusion.ir.generator import GENERATOR
from fusion.ir.scalar import symbol
from fusion.ir.subgraph import cut_out
from fusion.ir.tensor import Input, Operand, Random


@dataclass(frozen=True, eq=False)
class Region:
    """The fused work of one slot, between two ATen calls."""

    slot: int
    graph: Graph
    arguments: tuple[Operand, ...]
    """What each input of the graph stands for."""
    results: dict[Tensor, tuple[int, ...] | None]
    """What each output stands for, with its memory order. That is None for one written into an input."""
    matmuls: tuple[Input, ...]
    """The results of the matmuls that it runs in ATen's place."""

    @property
    def donated(self) -> list[Operand]:
        """The arguments whose memory its kernels may take for their results."""
        return [x for x, own in zip(self.arguments, self.graph.inputs) if isinstance(own, Input) and own.donated]

    @property
    def key(self) -> Hashable:
        """Equal for regions that can run each other's kernels."""
        numbers: dict[Operand, int] = {x: number for number, x in enumerate(self.graph.nodes)}

        def describe(x: Tensor) -> Hashable:
            fields = (getattr(x, field.name) for field in dataclasses.fields(x)[1:])
            return type(x), tuple(numbers.get(each, each) for each in x.operands), *fields

        outputs = tuple((numbers[output.value], output.target) for output in self.graph.outputs)
        return tuple(numbers.get(x, x) for x in self.graph.inputs), tuple(map(describe, self.graph.nodes)), outputs


def cut_region(roots: Roots, slot: int, matmuls: Sequence[Input], computed: Sequence[Tensor]) -> Region:
    """The region that runs `matmuls` and computes the roots `computed`. It stores what is needed outside it."""
    forms = {x: roots.imported.matmuls[x] for x in matmuls}
    own: dict[Tensor, None] = dict.fromkeys([*matmuls, *computed])
    escaping = (x for x in own if x in roots.always_stored or any(each not in own for each in roots.readers[x]))
    results = {x: roots.orders[x] for x in escaping}
    touched: list[Tensor] = [x for form in forms.values() for x in form.operands]
    touched += [x for root in computed for x in roots.reads[root] if x not in GENERATOR]
    touched += [roots.writes[x] for x in results if x in roots.writes]
    reads = [x for x in dict.fromkeys(touched) if x not in own]
    copies: dict[Tensor, Tensor] = {}
    offsets: dict[Scalar, Scalar] = {}

    def adjust(x: Tensor, copy: Tensor) -> Tensor:
        if isinstance(x, Input) and x in forms:
            return copies[forms[x].value]
        if isinstance(copy, Random) and copy.draw is None and copy.tensors:
            # Equal layers differ in the numbers of their draws, so those become arguments.
            seed, number, key = copy.operands
            offset = offsets.setdefault(copy.scalars[1], symbol(f"draw{len(offsets)}", number.dtype))
            copy = replace(copy, operands=(seed, offset, key))
        return copies.setdefault(x, copy)

    cut = cut_out([*reads, *(form.value for form in forms.values()), *results], set(reads), adjust)
    position = {x: number for number, x in enumerate(reads)}
    outputs = (
        Output(cut[x], position[roots.writes[x]]) if order is None else Output(primitives.copy(cut[x], order))
        for x, order in results.items()
    )
    numbers = [x for x in cut.symbols if x not in offsets.values()]
    graph = cut.graph(outputs, [*numbers, *offsets.values()])
    return Region(slot, graph, (*cut.reads, *numbers, *offsets), results, tuple(matmuls))


def in_order(imported: Imported, regions: Iterable[Region]) -> Iterator[Region | Node]:
    """The regions, and between them the calls that are left to ATen."""
    in_slot = {region.slot: region for region in regions}
    taken_over = {imported.inputs[x] for region in in_slot.values() for x in region.matmuls}
    for slot, node in enumerate([*imported.calls, None]):
        if slot in in_slot:
            yield in_slot[slot]
        if node is not None and node not in taken_over:
            yield node
