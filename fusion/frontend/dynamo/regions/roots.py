"""Finds the roots of a whole imported graph: the values that go through memory.

As in the segmenter, every other value is recomputed wherever it is used. Finding the roots before the graph is cut
into regions lets cheap values be recomputed across ATen calls too.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Container, Iterator

from fusion.frontend.dynamo.importing.importer import Imported
from fusion.frontend.dynamo.nodes import returned_bases
from fusion.ir import Graph, Output, Tensor
from fusion.ir.attention import evaluated_by_tile
from fusion.ir.graph import topological
from fusion.ir.layout import Layouts
from fusion.ir.movement import VIEWS, stretches
from fusion.ir.tensor import Broadcast, Cat, Copy, Input, Pointwise, Random, ResultOf, Scatter
from fusion.scheduler.partition.instructions import SLOW_OPS
from fusion.scheduler.partition.segmenter import find_roots


class Roots:
    """The roots of one graph, with what each reads and how early it could be computed."""

    def __init__(self, imported: Imported) -> None:
        self.imported = imported
        self.nbytes = functools.cache(lambda x: math.prod(imported.sizes.typical.all(x.shape)) * x.dtype.itemsize)
        whole = Graph((), tuple(map(Output, [*imported.stored.values(), *imported.writes, *imported.checks])))
        by_tile = evaluated_by_tile(whole.nodes)
        layouts, tables = Layouts(whole.nodes), [x for x in _tables(whole) if x not in by_tile]
        # One kernel gives all the results of a node, wherever the program picks them.
        imported.slots.update((x, imported.slots[x.source]) for x in whole.nodes if isinstance(x, ResultOf))
        self.writes = dict(_direct_writes(imported, whole))
        """The roots that overwrite an input, each with that input."""
        sums = _residual_sums(imported, whole, by_tile)
        needed = [*imported.stored.values(), *self.writes, *_draws(whole), *tables, *sums]
        found = find_roots(Graph((), tuple(map(Output, [*needed, *imported.checks]))), layouts, self.nbytes)
        self.position = {x: number for number, x in enumerate(imported.slots) if x in found}
        """Every root, operands first, with a number that sorts it into that order."""
        in_memory = {*found, *(x for x in whole.nodes if isinstance(x, Input))}
        self.reads = {x: [y for y in topological(x.tensors, in_memory) if y in in_memory] for x in self.position}
        """For each root, the inputs and the other roots that it is computed from."""
        self.readers: dict[Tensor, list[Tensor]] = defaultdict(list)
        self.earliest: dict[Tensor, int] = {x: slot for x, slot in imported.slots.items() if isinstance(x, Input)}
        """The first slot in which each input is there, or each root could be computed. A write keeps its slot."""
        for root, reads in self.reads.items():
            slot = imported.slots[root]
            bound = slot if root in self.writes else self.barrier_before(slot)
            self.earliest[root] = max([bound, *(self.earliest[x] for x in reads)])
            for x in reads:
                self.readers[x].append(root)

        seen = {value: imported.order(node) for node, value in imported.stored.items()}
        seen |= dict.fromkeys(imported.checks, ())
        seen |= {x: x.order for x in imported.matmuls if imported.inputs[x] in imported.needed}
        self.always_stored = {*seen, *self.writes}
        """The values that must be in memory even if no other region reads them."""
        self.orders: dict[Tensor, tuple[int, ...] | None] = {x: x.order for x in imported.matmuls}
        """The memory order in which each root or matmul is stored, or None if it is written into an input."""
        self.orders |= {x: layouts.order(x) for x in self.position}
        # A table is small and read many times, so it is laid out for its readers and not like its operands.
        self.orders |= {x: tuple(range(x.rank)) for x in tables}
        self.orders |= seen | dict.fromkeys(self.writes)

    def barrier_before(self, slot: int) -> int:
        """The first slot to which work from `slot` may move."""
        barriers = self.imported.barriers
        return barriers[bisect.bisect_right(barriers, slot) - 1]


def _direct_writes(imported: Imported, whole: Graph) -> Iterator[tuple[Tensor, Input]]:
    """Each value to write into an input, with that input.

    A scatter into an input that nothing else reads, such as a KV cache, is itself the write: it runs in place, and
    where the program has it.
    """
    returned = {imported.stored.get(node) for node in returned_bases(imported.graph)}
    for value, target in imported.writes.items():
        update = value.source
        direct = isinstance(update, Scatter) and update.source is target and whole.users[target] == [update]
        seen = imported.inputs[target] in imported.needed or update in returned
        yield update if direct and not seen else value, target


def _residual_sums(imported: Imported, whole: Graph, by_tile: Container[Tensor]) -> Iterator[Tensor]:
    """Values to store instead of a matmul's result, such as its sum with a residual.

    Such a value is the only use of the result, is no larger, and is read in several slots. Each of those slots would
    otherwise read both terms to compute it again.
    """
    ready: dict[Tensor, int] = {}
    for x in whole.nodes if imported.matmuls else ():
        ready[x] = imported.slots[x] if isinstance(x, Input) else max((ready[y] for y in x.tensors), default=0)
    for result in imported.matmuls:
        x, last, computes = result, None, False
        while len(whole.users.get(x, ())) == 1 and ready[x := whole.users[x][0]] == ready[result]:
            if not isinstance(x, (Pointwise, Copy, *VIEWS)) or x in by_tile:
                break
            computes = computes or isinstance(x, Pointwise)
            if computes and x.numel is result.numel and x.dtype.itemsize <= result.dtype.itemsize:
                last = x
        is_private = imported.inputs[result] not in imported.needed
        if last is not None and is_private and len({imported.slots[user] for user in whole.users[last]}) > 1:
            yield last


def _draws(graph: Graph) -> Iterator[Tensor]:
    """The random values to store, as they cost too much to draw again.

    If only a chain of unary ops uses one, the last value of the chain that is no larger is stored instead.
    """
    for x in graph.nodes:
        if isinstance(x, Random):
            while (
                len(users := graph.users[x]) == 1
                and _is_unary(users[0])
                and users[0].dtype.itemsize <= x.dtype.itemsize
            ):
                if any(x is output.value for output in graph.outputs):
                    break
                x = users[0]
            yield x


def _is_unary(x: Tensor) -> bool:
    return isinstance(x, Pointwise) and len(x.tensors) == 1


def _tables(graph: Graph) -> Iterator[Tensor]:
    """The results of slow ops that are about to be broadcast, each before any cast that widens it."""
    table: dict[Tensor, Tensor] = {}
    for x in graph.nodes:
        behind = [table[each] for each in x.tensors if each in table]
        if isinstance(x, Broadcast) and stretches(x):
            yield from behind
        elif isinstance(x, Pointwise) and (behind or x.op in SLOW_OPS):
            widens = x.op == "cast" and x.dtype.itemsize > x.source.dtype.itemsize
            table[x] = behind[0] if widens else x
        elif isinstance(x, Cat) and behind:
            table[x] = x
        elif isinstance(x, VIEWS) and behind:
            table[x] = behind[0]
