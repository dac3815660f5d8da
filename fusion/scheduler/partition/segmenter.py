"""Cuts a graph into segments, each of which a scheduler accepts.

Most values are cheap, and are recomputed wherever they are used. The rest are the graph's *roots*: outputs, reductions,
scans, matrix products and their operands, and shared values that cost more to recompute than to store. Each root
starts as a group of its own. Then pairs of groups merge, those that save the most bytes first.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import networkx as nx

from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph, topological
from fusion.ir.layout import Layouts, as_view
from fusion.ir.movement import VIEWS, view_base
from fusion.ir.scalar import ZERO
from fusion.ir.tensor import (
    Copy,
    ExternCall,
    Input,
    Matmul,
    MultiResult,
    Pointwise,
    Reduce,
    ResultOf,
    Scan,
    Scatter,
    Tensor,
    producer,
)
from fusion.scheduler.gemm.operands import operands_in_memory
from fusion.scheduler.segment import Rejection, Segment

CHEAP_OPS = 24
"""A shared value with more ops than this behind it is a root."""
MAX_VALUES = 2048
MAX_TENSORS = 64
MAX_REDUCTIONS = 16
"""Limits on what merging may put in one kernel. They keep segmenting near linear and the kernels quick to compile."""
SIBLING_REACH = 4
"""Of the roots that read one value, each is offered this many of those before it, and of those after it."""
TINY_BYTES = 1024
"""A broadcast value no larger than this stays in the cache, and is no reason to join those that read it."""


@dataclass(frozen=True)
class Cut:
    """Why a value goes through memory between two kernels."""

    value: Tensor
    reason: str


@dataclass(eq=False)
class _Group:
    roots: list[Tensor]
    reads: dict[Tensor, None]
    size: int
    rank: int
    """Its place in a topological order of the groups."""


def segment_graph(
    graph: Graph, layouts: Layouts, nbytes: Callable[[Tensor], int], accept: Callable[[Segment], Rejection | None]
) -> tuple[list[Segment], list[Cut]]:
    """The segments in an order that can run, and the reason for each edge between them."""
    return _Segmenter(graph, layouts, nbytes, accept).run()


def stored_bytes(x: Tensor, sizes: Evaluator) -> int:
    """The memory that a value of a specialised graph takes. A dim that an input only repeats takes none."""
    is_real = [stride is not ZERO for stride in x.scalars] if isinstance(x, Input) else [True] * x.rank
    return x.dtype.itemsize * math.prod(sizes(extent) for extent, real in zip(x.shape, is_real, strict=True) if real)


def library_operand(x: Tensor, layouts: Layouts) -> Tensor:
    """The value that must be in memory for a library to read `x`: what `x` is a view of, or else `x`."""
    base = view_base(x)
    return base if as_view(x, base, layouts[base]) is not None else x


def find_roots(graph: Graph, layouts: Layouts, nbytes: Callable[[Tensor], int]) -> dict[Tensor, None]:
    stored = {output.value for output in graph.outputs}
    for x in graph.nodes:
        if isinstance(x, ExternCall):
            stored.update(library_operand(operand, layouts) for operand in x.tensors)
        elif isinstance(x, Matmul):
            stored.update(operands_in_memory(x))
    uses: Counter[Tensor] = Counter()
    for x in reversed(graph.nodes):
        for operand in _used_by(x):
            uses[operand] += max(uses[x], 1) if isinstance(x, VIEWS) else 1
    roots: dict[Tensor, None] = {}
    ops: dict[Tensor, int] = {}
    leaves: dict[Tensor, frozenset[Tensor]] = {}
    for x in graph.nodes:
        ops[x] = 1 + sum(ops[operand] for operand in _used_by(x))
        leaves[x] = frozenset().union(*(leaves[operand] for operand in x.tensors))
        shared = uses[x] > 1 and not isinstance(x, VIEWS)
        costly = shared and (ops[x] > CHEAP_OPS or sum(map(nbytes, leaves[x])) > 2 * nbytes(x))
        is_contracted = isinstance(x, Pointwise) and x.op == "mul" and x.approximate  # Storing it would round it.
        too_large = (ops[x] > MAX_VALUES // 2 or len(leaves[x]) > MAX_TENSORS // 2) and not is_contracted
        always = (
            isinstance(x, Input | Reduce | Scan | Matmul | MultiResult | ResultOf)
            or _stands_alone(x)
            or _is_boundary(x)
        )
        # Stored as it is, a product would take twice the bytes.
        rounds_product = x.dtype.is_narrow and any(isinstance(leaf, Matmul) for leaf in leaves[x])
        if always or rounds_product or x in stored or costly or too_large:
            ops[x], leaves[x] = 0, frozenset([x])
            if not isinstance(x, Input):
                roots[x] = None
    return roots


def _used_by(x: Tensor) -> Collection[Tensor]:
    """Its operands, each once for each index that it is needed at."""
    return set(x.tensors) if isinstance(x, Pointwise) else x.tensors


def _stands_alone(x: Tensor) -> bool:
    return isinstance(producer(x), ExternCall | Scatter)


def _is_boundary(x: Tensor) -> bool:
    return isinstance(x, Copy) and x.boundary


class _Segmenter:
    def __init__(
        self,
        graph: Graph,
        layouts: Layouts,
        nbytes: Callable[[Tensor], int],
        accept: Callable[[Segment], Rejection | None],
    ) -> None:
        self.layouts, self.nbytes, self.accept = layouts, nbytes, accept
        self.outputs = {output.value for output in graph.outputs}
        self.position = {x: number for number, x in enumerate(graph.nodes)}
        self.owner: dict[Tensor, _Group] = {}
        self.readers: dict[Tensor, dict[_Group, None]] = {x: {} for x in graph.nodes}
        self.order: nx.DiGraph[_Group] = nx.DiGraph()
        self.refusals: dict[Tensor, str] = {}
        in_memory: set[Tensor] = {x for x in graph.nodes if isinstance(x, Input)}
        for rank, root in enumerate(find_roots(graph, layouts, nbytes)):
            if isinstance(root, ResultOf):  # It is a root of the group of the node that computes it.
                continue
            cone, results = list(topological([root], in_memory)), graph.results_of(root)
            # A library reads the base of a view, even if the view is stored too.
            reads = [library_operand(x, layouts) for x in root.tensors] if isinstance(root, ExternCall) else cone
            if isinstance(root, Matmul):
                reads = [*operands_in_memory(root), *topological(root.bounds, in_memory)]
            self._add(_Group(results, dict.fromkeys(x for x in reads if x in in_memory), len(cone), rank))
            in_memory.update(results)
        self.siblings: dict[Tensor, list[tuple[Tensor, Tensor]]] = {root: [] for root in self.owner}
        """For each root, the values that it reads, each with a nearby root that reads it too."""
        for x, readers in self.readers.items():
            roots = [group.roots[0] for group in readers]
            for number, root in enumerate(roots):
                nearby = roots[max(number - SIBLING_REACH, 0) : number + SIBLING_REACH + 1]
                self.siblings[root] += ((x, other) for other in nearby)

    def run(self) -> tuple[list[Segment], list[Cut]]:
        tickets = itertools.count()
        queue: list[tuple[int, int, _Group, _Group]] = []

        def offer(group: _Group) -> None:
            for other in self._neighbours(group):
                heapq.heappush(queue, (-self._saving(group, other), next(tickets), group, other))

        for group in self.order:
            offer(group)
        tried: set[frozenset[_Group]] = set()
        while queue:
            *_, first, second = heapq.heappop(queue)
            pair = frozenset((first, second))
            if first in self.order and second in self.order and pair not in tried:
                tried.add(pair)
                if merged := self._merge(*sorted(pair, key=lambda group: group.rank)):
                    offer(merged)
        groups = sorted(self.order, key=lambda group: group.rank)
        cuts = [Cut(x, reason) for x, reason in self.refusals.items() if self.readers[x]]
        return [self._segment(group.roots, group.reads, {group}) for group in groups], cuts

    def _add(self, group: _Group) -> None:
        self.order.add_node(group)
        for x in group.roots:
            self.owner[x] = group
            self.order.add_edges_from((group, reader) for reader in self.readers[x])
        for x in group.reads:
            self.readers[x][group] = None
            if x in self.owner:
                self.order.add_edge(self.owner[x], group)

    def _remove(self, group: _Group) -> None:
        self.order.remove_node(group)
        for x in group.reads:
            del self.readers[x][group]

    def _neighbours(self, group: _Group) -> Iterator[_Group]:
        """Its producers and consumers, and the nearest siblings with which it shares a sizeable input."""
        found = dict.fromkeys(nx.all_neighbors(self.order, group))
        largest = max((*group.roots, *group.reads), key=self.nbytes)
        for root in group.roots:
            found.update((self.owner[other], None) for x, other in self.siblings[root] if self._is_sizeable(x, largest))
        return (other for other in found if other is not group)

    def _is_sizeable(self, x: Tensor, largest: Tensor) -> bool:
        if self.nbytes(x) <= TINY_BYTES:
            return x.numel is largest.numel and (x.rank > 0 or largest.rank == 0)
        return 8 * self.nbytes(x) >= self.nbytes(largest)

    def _saving(self, first: _Group, second: _Group) -> int:
        """The bytes that need not be read or written if the two are one kernel."""
        saved = sum(self.nbytes(x) for x in first.reads if x in second.reads)
        for x in self._passed(first, second):
            saved += self.nbytes(x) * (1 if self._is_needed_outside(x, {first, second}) else 2)
        return saved

    def _passed(self, first: _Group, second: _Group) -> list[Tensor]:
        return [x for a, b in ((first, second), (second, first)) for x in b.reads if self.owner.get(x) is a]

    def _is_needed_outside(self, x: Tensor, groups: Collection[_Group]) -> bool:
        return x in self.outputs or any(reader not in groups for reader in self.readers[x])

    def _segment(self, roots: list[Tensor], reads: Iterable[Tensor], groups: Collection[_Group]) -> Segment:
        written = [x for x in roots if self._is_needed_outside(x, groups)]
        written.sort(key=self.nbytes, reverse=True)
        in_place: dict[Tensor, Tensor] = {x: x.source for x in written if isinstance(x, Scatter)}
        return Segment({x: self.layouts[x] for x in reads}, {x: self.layouts[x] for x in written}, in_place)

    def _merge(self, early: _Group, late: _Group) -> _Group | None:
        passed = self._passed(early, late)
        roots = sorted(early.roots + late.roots, key=self.position.__getitem__)
        reads = {x: None for x in early.reads | late.reads if x not in passed}
        merged = _Group(roots, reads, early.size + late.size, early.rank)
        if any(map(_stands_alone, roots)):
            rejection: Rejection | None = Rejection("a library call or a scatter runs by itself")
        elif any(map(_is_boundary, passed)):
            rejection = Rejection("it must be stored before it is used")
        elif any(self.order.has_edge(early, group) for group in self._between(late, early, self.order.predecessors)):
            rejection = Rejection("another kernel must run between its producer and its user")
        elif self._is_too_large(merged):
            rejection = Rejection("one kernel would be too large")
        else:
            rejection = self.accept(self._segment(roots, reads, {early, late}))
        if rejection is not None:
            self.refusals.update(dict.fromkeys(passed, rejection.reason))
            return None
        # Of the groups ranked between the two, what `late` needs moves ahead, and what needs `early` moves behind.
        before = sorted(self._between(late, early, self.order.predecessors), key=lambda group: group.rank)
        after = sorted(self._between(early, late, self.order.successors), key=lambda group: group.rank)
        ranks = sorted(group.rank for group in (early, late, *before, *after))
        for group, rank in zip((*before, merged), ranks, strict=False):
            group.rank = rank
        for group, rank in zip(reversed(after), reversed(ranks), strict=False):
            group.rank = rank
        self._remove(early)
        self._remove(late)
        self._add(merged)
        return merged

    def _is_too_large(self, group: _Group) -> bool:
        tensors = len(group.reads) + len(self.outputs.intersection(group.roots))
        reductions = sum(isinstance(x, Reduce) for x in group.roots)
        return group.size > MAX_VALUES or tensors > MAX_TENSORS or reductions > MAX_REDUCTIONS

    @staticmethod
    def _between(start: _Group, end: _Group, step: Callable[[_Group], Iterable[_Group]]) -> Iterator[_Group]:
        """The groups that `step` leads to from `start`, as far as they are ranked between the two, nearest first."""
        low, high = sorted((start.rank, end.rank))
        seen: set[_Group] = set()
        frontier = deque([start])
        while frontier:
            fresh = [group for group in step(frontier.popleft()) if low < group.rank < high and group not in seen]
            seen.update(fresh)
            frontier += fresh
            yield from fresh
