"""Decides which values go through memory, and between which two ATen calls each is computed.

As in the segmenter, only *roots* are placed. Every other value is recomputed wherever it is used. A matrix product
leaves ATen for the slot after it if its epilogue is placed there.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from networkx.utils import UnionFind

from fusion.frontend.dynamo.importing.importer import Imported
from fusion.frontend.dynamo.nodes import base, returned_bases
from fusion.frontend.dynamo.regions.epilogues import Epilogues
from fusion.ir import Graph, Output, Tensor
from fusion.ir.graph import topological
from fusion.ir.layout import Layouts
from fusion.ir.movement import VIEWS, stretches
from fusion.ir.tensor import Broadcast, Call, Input, Pointwise, Random, Scatter
from fusion.scheduler.partition.segmenter import find_roots

SLOW_OPS = frozenset({"sin", "cos", "tan", "asin", "acos", "atan", "atan2", "lgamma", "erfinv"})
"""Ops of so many instructions that a table of their results, such as RoPE's, should be read and not recomputed."""
REACH = 8
"""How many of the latest slots that touch a value are offered its next reader."""


class Placement:
    def __init__(self, imported: Imported) -> None:
        self._imported = imported
        self._nbytes = functools.cache(lambda x: math.prod(imported.sizes.typical.all(x.shape)) * x.dtype.itemsize)
        needed = [*imported.stored.values(), *imported.writes, *imported.checks]
        whole = Graph((), tuple(map(Output, needed)))
        self.layouts = Layouts(whole.nodes)
        self.writes = dict(self._direct_writes(whole))
        """The roots that overwrite an input."""
        self.tables = dict.fromkeys(_tables(whole))
        """Small and read many times, so their layout should suit their readers, whatever their operands' is."""
        self._epilogues = epilogues = Epilogues(imported, whole)
        needed = [*imported.stored.values(), *self.writes, *_draws(whole), *self.tables, *epilogues.stand_ins()]
        needed += imported.checks
        found = find_roots(Graph((), tuple(map(Output, needed))), self.layouts, self._nbytes)
        roots = [x for x in imported.slots if x in found]
        in_memory = {*roots, *(x for x in whole.nodes if isinstance(x, Input))}
        self.reads = {root: [x for x in topological(root.tensors, in_memory) if x in in_memory] for root in roots}
        self.slots = {x: max(imported.slots[x], epilogues.earliest(x)) for x in in_memory}
        passed_on = (x for root in roots for x in self.reads[root] if self.slots[x] != self.slots[root])
        self._fusible = {x for x in (*imported.stored.values(), *self.writes, *passed_on) if x in epilogues}
        """The epilogues that are stored in any case. Any other would only take the product's place in memory."""
        self.roots: dict[int, list[Tensor]] = defaultdict(list)
        """The roots of each slot, operands first."""
        self._place(roots)
        self.products: dict[int, list[Input]] = defaultdict(list)
        """The products that each slot starts with."""
        for x in filter(self._takes_over, imported.products):
            self.products[epilogues.earliest(x)].append(x)

    def _direct_writes(self, whole: Graph) -> Iterator[tuple[Tensor, Input]]:
        """A scatter into an input that nothing else reads, such as a KV cache, is done in place and in its turn."""
        imported = self._imported
        returned = {imported.stored.get(node) for node in returned_bases(imported.graph)}
        for value, target in imported.writes.items():
            update = value.source
            direct = isinstance(update, Scatter) and update.source is target and whole.users[target] == [update]
            seen = imported.inputs[target] in imported.needed or update in returned
            yield update if direct and not seen else value, target

    def _takes_over(self, product: Input) -> bool:
        imported, slot = self._imported, self._epilogues.earliest(product)
        roots = self.roots.get(slot, [])
        written = {imported.inputs[self.writes[x]] for x in roots if x in self.writes}
        if any(base(imported.inputs[x]) in written for x in imported.factors[product]):
            imported.calls[imported.inputs[product]] = "the work that follows it overwrites an operand"
            return False
        # cuBLAS is hard to beat only at plain products.
        is_plain = isinstance(imported.products[product], Call)
        return not is_plain or imported.options.matmul == "fusion" or self._has_epilogue(roots, slot)

    def _has_epilogue(self, roots: list[Tensor], slot: int) -> bool:
        return any(x in self._fusible and self._epilogues.earliest(x) == slot for x in roots)

    def _place(self, roots: list[Tensor]) -> None:
        """Work stays where the program has it, unless an earlier slot has much of what it reads on the chip anyway."""
        written_in: dict[int, list[Tensor]] = defaultdict(list)
        for root in roots:
            written_in[self.slots[root]].append(root)
        touched_in: dict[Tensor, list[int]] = defaultdict(list)
        for slot in sorted(written_in):
            for group in self._groups(written_in[slot]):
                reads = {x for root in group for x in self.reads[root]}.difference(group)
                chosen = self._best_slot(group, reads, slot, touched_in)
                for x in (*reads, *group):
                    if chosen not in touched_in[x][-REACH:]:
                        touched_in[x].append(chosen)
                self.slots.update(dict.fromkeys(group, chosen))
        for root in roots:
            self.roots[self.slots[root]].append(root)

    def _groups(self, roots: list[Tensor]) -> list[list[Tensor]]:
        """The roots that belong together, as one reads another or both read the same large value."""
        together: UnionFind[Tensor] = UnionFind(roots)
        own = set(roots)
        for root in roots:
            largest = max(map(self._nbytes, (root, *self.reads[root])))
            together.union(root, *(x for x in self.reads[root] if x in own or 8 * self._nbytes(x) >= largest))
        groups: dict[Tensor, list[Tensor]] = defaultdict(list)
        for root in roots:
            groups[together[root]].append(root)
        return list(groups.values())

    def _best_slot(
        self, group: list[Tensor], reads: set[Tensor], slot: int, touched_in: dict[Tensor, list[int]]
    ) -> int:
        if any(root in self.writes for root in group):
            return slot
        barriers = self._imported.barriers
        earliest = max([barriers[bisect.bisect_right(barriers, slot) - 1], *(self.slots[x] for x in reads)])
        if self._has_epilogue(group, earliest):
            return earliest
        saved: Counter[int] = Counter()
        for x in reads:
            saved.update({each: self._nbytes(x) for each in touched_in[x][-REACH:] if earliest <= each <= slot})
        best = max(saved, key=lambda each: (saved[each], each), default=slot)
        # Moving up holds the results for longer, which only a real saving is worth.
        return best if 2 * saved[best] >= max(map(self._nbytes, (*reads, *group))) else slot


def _draws(graph: Graph) -> Iterator[Tensor]:
    """Random values, which cost too much to draw again. Of a chain of ops on one, the last is kept if no larger."""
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
    """Slow values that are about to be broadcast, at their narrowest."""
    table: dict[Tensor, Tensor] = {}
    for x in graph.nodes:
        behind = [table[each] for each in x.tensors if each in table]
        if isinstance(x, Broadcast) and stretches(x):
            yield from behind
        elif isinstance(x, Pointwise) and (behind or x.op in SLOW_OPS):
            widens = x.op == "cast" and x.dtype.itemsize > x.source.dtype.itemsize
            table[x] = behind[0] if widens else x
        elif isinstance(x, VIEWS) and behind:
            table[x] = behind[0]
