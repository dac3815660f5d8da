"""Cuts the work of each slot out as a graph of its own. Those of repeated layers come out equal."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

from torch.fx import Node

from fusion.frontend.dynamo.importing.importer import Imported
from fusion.frontend.dynamo.regions.placement import Placement
from fusion.ir import Graph, Output, Scalar, Tensor, primitives
from fusion.ir.arithmetic import symbols
from fusion.ir.generator import GENERATOR
from fusion.ir.graph import topological, with_generator
from fusion.ir.scalar import symbol
from fusion.ir.tensor import Input, Operand, Random


@dataclass(frozen=True, eq=False)
class Region:
    slot: int
    graph: Graph
    arguments: tuple[Operand, ...]
    """What each input of the graph stands for."""
    results: dict[Tensor, tuple[int, ...] | None]
    """What each output stands for, with its memory order. That is None for one written into an input."""
    products: tuple[Input, ...]
    """The results of the calls that it runs in ATen's place."""

    @property
    def key(self) -> Hashable:
        """Equal for regions that can run each other's kernels."""
        numbers: dict[Operand, int] = {x: number for number, x in enumerate(self.graph.nodes)}

        def describe(x: Tensor) -> Hashable:
            fields = (getattr(x, field.name) for field in dataclasses.fields(x)[1:])
            return type(x), tuple(numbers.get(each, each) for each in x.operands), *fields

        outputs = tuple((numbers[output.value], output.target) for output in self.graph.outputs)
        return tuple(numbers.get(x, x) for x in self.graph.inputs), tuple(map(describe, self.graph.nodes)), outputs


def find_regions(imported: Imported) -> Iterator[Region]:
    placement = Placement(imported)
    orders = {value: imported.order(node) for node, value in imported.stored.items()}
    orders |= dict.fromkeys(imported.checks, ())
    for root, reads in placement.reads.items():
        for x in reads:
            if x not in orders and placement.slots[x] != placement.slots[root]:
                orders[x] = tuple(range(x.rank)) if x in placement.tables else placement.layouts.order(x)
    orders |= {x: x.order for x in imported.products if imported.inputs[x] in imported.needed}
    for slot in sorted({*placement.roots, *placement.products}):
        roots, products = placement.roots[slot], placement.products[slot]
        own: dict[Tensor, None] = dict.fromkeys([*products, *roots])
        results = {x: None if x in placement.writes else orders[x] for x in own if x in orders or x in placement.writes}
        touched: list[Tensor] = [x for product in products for x in imported.factors[product]]
        touched += [x for root in roots for x in placement.reads[root] if x not in GENERATOR]
        touched += [placement.writes[x] for x in results if x in placement.writes]
        reads = [x for x in dict.fromkeys(touched) if x not in own]
        yield _cut_out(slot, reads, results, placement.writes, {x: imported.products[x] for x in products})


def in_order(imported: Imported, regions: Iterable[Region]) -> Iterator[Region | Node]:
    """The regions, and between them the calls that are left to ATen."""
    in_slot = {region.slot: region for region in regions}
    taken_over = {imported.inputs[x] for region in in_slot.values() for x in region.products}
    for slot, node in enumerate([*imported.calls, None]):
        if slot in in_slot:
            yield in_slot[slot]
        if node is not None and node not in taken_over:
            yield node


def _cut_out(
    slot: int,
    reads: list[Tensor],
    results: dict[Tensor, tuple[int, ...] | None],
    writes: dict[Tensor, Input],
    products: dict[Input, Tensor],
) -> Region:
    new: dict[Tensor, Tensor] = {x: Input((), x.shape, x.dtype, tuple(range(x.rank))) for x in reads}
    numbers: dict[Scalar, None] = dict.fromkeys(found for x in reads for extent in x.shape for found in symbols(extent))
    draws = itertools.count()
    offsets: dict[Scalar, Scalar] = {}

    def renamed(operands: tuple[Operand, ...]) -> tuple[Operand, ...]:
        return tuple(new.get(x, x) if isinstance(x, Tensor) else x for x in operands)

    for x in list(topological([*products.values(), *results], new)):
        if isinstance(x, Input) and x in products:
            new[x] = new[products[x]]
        elif x not in new and x not in GENERATOR:
            moved = replace(x, operands=renamed(x.operands))
            if isinstance(moved, Random) and moved.draw is not None:
                moved = replace(moved, draw=next(draws))
            elif isinstance(moved, Random) and moved.tensors:  # Equal layers differ in the numbers of their draws.
                seed, number, key = moved.operands
                offset = offsets.setdefault(x.scalars[1], symbol(f"draw{len(offsets)}", number.dtype))
                moved = replace(moved, operands=(seed, offset, key))
            new[x] = moved
            numbers.update(dict.fromkeys(found for each in (*x.shape, *x.scalars) for found in symbols(each)))
    position = {x: number for number, x in enumerate(reads)}
    outputs = (
        Output(new[x], position[writes[x]]) if order is None else Output(primitives.copy(new[x], order))
        for x, order in results.items()
    )
    arguments: tuple[Operand, ...] = (*reads, *(x for x in numbers if x not in GENERATOR))
    graph = Graph((*renamed(arguments), *offsets.values()), tuple(outputs))
    return Region(slot, with_generator(graph), (*arguments, *offsets), results, tuple(products))
