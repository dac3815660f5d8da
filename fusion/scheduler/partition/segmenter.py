"""Cuts a graph into segments, each of which a scheduler accepts.

Most values are cheap, and are recomputed wherever they are used. The rest are the graph's *roots*: outputs, reductions,
scans, matmuls and their operands, and shared or broadcast values that cost more to recompute than to store. Each root
starts as a *part* of its own. Pairs of parts then merge, those that save the most bytes first, as long
as a scheduler accepts the result. The parts that remain are the segments.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import networkx as nx

from fusion.ir.attention import AttentionNode, evaluated_by_tile, functions_of_scores
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph, topological
from fusion.ir.layout import Layouts, as_view
from fusion.ir.movement import VIEWS, stretches, view_base
from fusion.ir.scalar import ZERO
from fusion.ir.tensor import (
    Broadcast,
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
    SegmentedReduce,
    Tensor,
    producer,
)
from fusion.scheduler.attention.operands import attention_operands_in_memory
from fusion.scheduler.gemm.operands import computed_in_mainloops, operands_in_memory
from fusion.scheduler.partition.instructions import costly_broadcasts, gathers_windows
from fusion.scheduler.partition.prologues import Prologue, find_prologues, only_in_prologues
from fusion.scheduler.segment import Rejection, Segment

CHEAP_OPS = 24
"""A shared value with more ops than this behind it is a root."""
MAX_VALUES = 2048
MAX_TENSORS = 64
MAX_REDUCTIONS = 16
"""Limits on what merging may put in one kernel. They keep segmenting near linear and the kernels quick to compile."""
SIBLING_REACH = 4
"""A root may merge with this many earlier readers of a value that it reads, and as many later ones."""
TINY_BYTES = 1024
"""A broadcast value no larger than this stays in the cache, and is no reason to merge its readers."""
LARGE_BYTES = 8 << 20
"""A value of this size takes longer to move than a kernel takes to launch."""


@dataclass(frozen=True)
class Cut:
    """Why a value goes through memory between two kernels."""

    value: Tensor
    reason: str


@dataclass(eq=False)
class _Part:
    """Roots that one kernel could compute, with the values in memory that they read and their number of ops."""

    roots: list[Tensor]
    reads: dict[Tensor, None]
    size: int
    rank: int
    """Its place in a topological order of the parts."""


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


def _needed_in_memory(graph: Graph, layouts: Layouts) -> set[Tensor]:
    """The outputs, and what libraries and tensor-core kernels read, apart from the A of a matmul that streams."""
    stored = {output.value for output in graph.outputs}
    for x in graph.nodes:
        if isinstance(x, ExternCall):
            stored.update(library_operand(operand, layouts) for operand in x.tensors)
        elif isinstance(x, Matmul):
            stored.update(operands_in_memory(x))
        elif isinstance(x, AttentionNode):
            stored.update(attention_operands_in_memory(x))
    return stored


def _prologues(graph: Graph, layouts: Layouts) -> dict[Tensor, Prologue]:
    """How each matmul that streams gets its A."""
    operands = {x: x.source for x in graph.nodes if isinstance(x, Matmul) and x.streams}
    found = find_prologues(graph, operands.values(), _needed_in_memory(graph, layouts)) if operands else {}
    return {x: found[a] for x, a in operands.items()}


def find_roots(
    graph: Graph, layouts: Layouts, nbytes: Callable[[Tensor], int], prologues: Collection[Prologue] = ()
) -> dict[Tensor, None]:
    """The values that are computed once and may be stored, operands first. All others are recomputed at each use."""
    by_tile, of_scores = _computed_by_tile(graph), functions_of_scores(graph.nodes)
    needed = _needed_in_memory(graph, layouts).union(*(each.reads for each in prologues))
    absorbed = only_in_prologues(graph, prologues, needed)
    stored = needed | costly_broadcasts(graph, nbytes, by_tile)
    uses: Counter[Tensor] = Counter()
    for x in reversed(graph.nodes):
        for operand in _used_by(x):
            uses[operand] += max(uses[x], 1) if isinstance(x, VIEWS) else 1
    widened = {x.source for x in graph.nodes if uses[x] > 1 and _widens(x) and not isinstance(x.source, VIEWS)}
    roots: dict[Tensor, None] = {}
    ops: dict[Tensor, int] = {}
    leaves: dict[Tensor, frozenset[Tensor]] = {}
    for x in graph.nodes:
        ops[x] = 1 + sum(ops[operand] for operand in _used_by(x))
        leaves[x] = frozenset().union(*(leaves[operand] for operand in x.tensors))
        shared = uses[x] > 1 and not isinstance(x, VIEWS)
        costly = shared and (ops[x] > CHEAP_OPS or sum(map(nbytes, leaves[x])) > 2 * nbytes(x))
        costly |= x in widened and ops[x] >= CHEAP_OPS  # It is stored in the place of its cast, in fewer bytes.
        is_contracted = isinstance(x, Pointwise) and x.op == "mul" and x.approximate  # Storing it would round it.
        too_large = (ops[x] > MAX_VALUES // 2 or len(leaves[x]) > MAX_TENSORS // 2) and not is_contracted
        always = (
            isinstance(x, Input | Reduce | SegmentedReduce | Scan | Matmul | MultiResult | ResultOf)
            or _stands_alone(x)
            or _is_boundary(x)
        )
        # Stored as it is, a matmul's FP32 result would take twice the bytes.
        rounds_matmul = x.dtype.is_narrow and x not in of_scores and any(isinstance(leaf, Matmul) for leaf in leaves[x])
        is_root = always or rounds_matmul or x in stored or ((costly or too_large) and x not in by_tile)
        if is_root and x not in absorbed:
            ops[x], leaves[x] = 0, frozenset([x])
            if not isinstance(x, Input):
                roots[x] = None
    return roots


def _computed_by_tile(graph: Graph) -> set[Tensor]:
    """The values that a tensor-core kernel computes for each of its tiles, whatever they cost."""
    return {*evaluated_by_tile(graph.nodes), *computed_in_mainloops(graph.nodes)}


def _used_by(x: Tensor) -> Collection[Tensor]:
    """The operands of `x`, each once for each index that it is needed at."""
    return set(x.tensors) if isinstance(x, Pointwise) else x.tensors


def _widens(x: Tensor) -> bool:
    return isinstance(x, Pointwise) and x.op == "cast" and x.source.dtype.is_narrow and not x.dtype.is_narrow


def _stands_alone(x: Tensor) -> bool:
    return isinstance(producer(x), AttentionNode | ExternCall | Scatter)


def _is_one_more_store(x: Tensor, roots: Iterable[Tensor]) -> bool:
    """Whether `x` is a scatter that only sets elements, as a cache's write does, after a GEMV or a reduction."""
    if not isinstance(x, Scatter) or x.op is not None:
        return False
    return any(isinstance(each, Reduce) or (isinstance(each, Matmul) and each.streams) for each in roots)


def _is_boundary(x: Tensor) -> bool:
    return isinstance(x, Copy) and x.boundary


def _sums_columns_of_gemm(gemm: _Part, other: _Part) -> bool:
    """Such a merge is tried last, as a memory-bound kernel that reads the same values sums their columns for less."""
    sums_columns = any(isinstance(x, Reduce) and x.source.rank - 1 not in x.dims for x in other.roots)
    return sums_columns and any(isinstance(x, Matmul) for x in gemm.roots)


class _Segmenter:
    """Merges the parts of one graph. `order` is the graph of the parts, and their ranks keep it sorted."""

    def __init__(
        self,
        graph: Graph,
        layouts: Layouts,
        nbytes: Callable[[Tensor], int],
        accept: Callable[[Segment], Rejection | None],
    ) -> None:
        self.layouts, self.nbytes, self.accept = layouts, nbytes, accept
        self.outputs = {output.value for output in graph.outputs}
        self.costly = costly_broadcasts(graph, nbytes, _computed_by_tile(graph))
        self.gathered: set[Tensor] = set()
        """The large roots that take many loads for each element."""
        self.position = {x: number for number, x in enumerate(graph.nodes)}
        self.owner: dict[Tensor, _Part] = {}
        self.readers: dict[Tensor, dict[_Part, None]] = {x: {} for x in graph.nodes}
        self.order: nx.DiGraph[_Part] = nx.DiGraph()
        self.refusals: dict[Tensor, str] = {}
        in_memory: set[Tensor] = {x for x in graph.nodes if isinstance(x, Input)}
        self.prologues = _prologues(graph, layouts)
        for rank, root in enumerate(find_roots(graph, layouts, nbytes, self.prologues.values())):
            if isinstance(root, ResultOf):  # It is a root of the part of the node that computes it.
                continue
            cone, results = list(topological([root], in_memory)), graph.results_of(root)
            # A library reads the base of a view, even if the view is stored too.
            reads = [library_operand(x, layouts) for x in root.tensors] if isinstance(root, ExternCall) else cone
            if isinstance(root, Matmul):
                reads = [*self._prologue_reads(root), *operands_in_memory(root), *topological(root.bounds, in_memory)]
            elif isinstance(root, AttentionNode):
                reads = [*attention_operands_in_memory(root), *cone]
            if nbytes(root) >= LARGE_BYTES and isinstance(root, Pointwise) and gathers_windows(cone):
                self.gathered.add(root)
            self._add(_Part(results, dict.fromkeys(x for x in reads if x in in_memory), len(cone), rank))
            in_memory.update(results)
        self.siblings: dict[Tensor, list[tuple[Tensor, Tensor]]] = {root: [] for root in self.owner}
        """For each root, the values that it reads, each with a nearby root that reads it too."""
        for x, readers in self.readers.items():
            roots = [part.roots[0] for part in readers]
            for number, root in enumerate(roots):
                nearby = roots[max(number - SIBLING_REACH, 0) : number + SIBLING_REACH + 1]
                self.siblings[root] += ((x, other) for other in nearby)

    def run(self) -> tuple[list[Segment], list[Cut]]:
        tickets = itertools.count()
        queue: list[tuple[bool, int, int, _Part, _Part]] = []

        def offer(part: _Part) -> None:
            for other in self._neighbours(part):
                is_late = _sums_columns_of_gemm(part, other) or _sums_columns_of_gemm(other, part)
                heapq.heappush(queue, (is_late, -self._saving(part, other), next(tickets), part, other))

        for part in self.order:
            offer(part)
        tried: set[frozenset[_Part]] = set()
        while queue:
            *_, first, second = heapq.heappop(queue)
            pair = frozenset((first, second))
            if first in self.order and second in self.order and pair not in tried:
                tried.add(pair)
                if merged := self._merge(*sorted(pair, key=lambda part: part.rank)):
                    offer(merged)
        parts = sorted(self.order, key=lambda part: part.rank)
        cuts = [Cut(x, reason) for x, reason in self.refusals.items() if self.readers[x]]
        return [self._segment(part.roots, part.reads, {part}) for part in parts], cuts

    def _prologue_reads(self, root: Tensor) -> tuple[Tensor, ...]:
        return self.prologues[root].reads if root in self.prologues else ()

    def _add(self, part: _Part) -> None:
        self.order.add_node(part)
        for x in part.roots:
            self.owner[x] = part
            self.order.add_edges_from((part, reader) for reader in self.readers[x])
        for x in part.reads:
            self.readers[x][part] = None
            if x in self.owner:
                self.order.add_edge(self.owner[x], part)

    def _remove(self, part: _Part) -> None:
        self.order.remove_node(part)
        for x in part.reads:
            del self.readers[x][part]

    def _neighbours(self, part: _Part) -> Iterator[_Part]:
        """The part's producers and consumers, and the nearest parts with which it shares a sizeable input."""
        found = dict.fromkeys(nx.all_neighbors(self.order, part))
        largest = max((*part.roots, *part.reads), key=self.nbytes)
        for root in part.roots:
            for x, other in self.siblings[root]:
                if self._is_sizeable(x, largest) or (x.rank > 0 and self._are_tiny_twins(root, other)):
                    found[self.owner[other]] = None
        return (other for other in found if other is not part)

    def _is_sizeable(self, x: Tensor, largest: Tensor) -> bool:
        """Whether reading `x` once and not twice is worth a merge, for a part whose largest value is `largest`."""
        if self.nbytes(x) <= TINY_BYTES:
            return x.numel is largest.numel and (x.rank > 0 or largest.rank == 0)
        return 8 * self.nbytes(x) >= self.nbytes(largest)

    def _are_tiny_twins(self, root: Tensor, other: Tensor) -> bool:
        """Whether two roots, such as RoPE's tables for one token, have one shape and cost little but their launches."""
        return (
            root.shape == other.shape
            and all(isinstance(x, Pointwise | Copy) for x in (root, other))
            and self.nbytes(root) <= TINY_BYTES
        )

    def _saving(self, first: _Part, second: _Part) -> int:
        """The bytes that need not be read or written if the two are one kernel."""
        saved = sum(self.nbytes(x) for x in first.reads if x in second.reads)
        for x in self._passed(first, second):
            saved += self.nbytes(x) * (1 if self._is_needed_outside(x, {first, second}) else 2)
        return saved

    def _passed(self, first: _Part, second: _Part) -> list[Tensor]:
        """The values that one of the two parts computes and the other reads."""
        return [x for a, b in ((first, second), (second, first)) for x in b.reads if self.owner.get(x) is a]

    def _is_needed_outside(self, x: Tensor, parts: Collection[_Part]) -> bool:
        return x in self.outputs or any(reader not in parts for reader in self.readers[x])

    def _segment(self, roots: list[Tensor], reads: Iterable[Tensor], parts: Collection[_Part]) -> Segment:
        written = [x for x in roots if self._is_needed_outside(x, parts)]
        written.sort(key=self.nbytes, reverse=True)
        in_place: dict[Tensor, Tensor] = {x: x.source for x in written if isinstance(x, Scatter)}
        return Segment({x: self.layouts[x] for x in reads}, {x: self.layouts[x] for x in written}, in_place)

    def _merge(self, early: _Part, late: _Part) -> _Part | None:
        """Merges two parts, or notes why the values between them must be stored and returns None."""
        passed = self._passed(early, late)
        roots = sorted(early.roots + late.roots, key=self.position.__getitem__)
        reads = {x: None for x in early.reads | late.reads if x not in passed}
        merged = _Part(roots, reads, early.size + late.size, early.rank)
        if any(_stands_alone(x) and not _is_one_more_store(x, roots) for x in roots):
            rejection: Rejection | None = Rejection("attention, a library call or a scatter runs by itself")
        elif any(x in passed for root in late.roots for x in self._prologue_reads(root)):
            rejection = Rejection("the operands of a matmul must be in memory")
        elif any(map(_is_boundary, passed)):
            rejection = Rejection("it must be stored before it is used")
        elif any(self.order.has_edge(early, part) for part in self._between(late, early, self.order.predecessors)):
            rejection = Rejection("another kernel must run between its producer and its user")
        elif self._is_too_large(merged):
            rejection = Rejection("one kernel would be too large")
        else:
            segment = self._segment(roots, reads, {early, late})
            rejection = self._repeats_costly_value(segment) or self._starves_reduction(segment) or self.accept(segment)
        if rejection is not None:
            self.refusals.update(dict.fromkeys(passed, rejection.reason))
            return None
        # Of the parts ranked between the two, what `late` needs moves ahead, and what needs `early` moves behind.
        before = sorted(self._between(late, early, self.order.predecessors), key=lambda part: part.rank)
        after = sorted(self._between(early, late, self.order.successors), key=lambda part: part.rank)
        ranks = sorted(part.rank for part in (early, late, *before, *after))
        for part, rank in zip((*before, merged), ranks, strict=False):
            part.rank = rank
        for part, rank in zip(reversed(after), reversed(ranks), strict=False):
            part.rank = rank
        self._remove(early)
        self._remove(late)
        self._add(merged)
        return merged

    def _repeats_costly_value(self, segment: Segment) -> Rejection | None:
        """Refuses to broadcast a costly value where it is computed. Only a kernel that reduces has it once a row."""
        if self.costly.isdisjoint(segment.computed):
            return None
        sources = {view_base(x) for x in segment.computed if isinstance(x, Broadcast) and stretches(x)}
        for x in sources.intersection(self.costly).difference(segment.reads):
            behind = (each for each in topological([x], segment.reads) if each not in segment.reads)
            if not any(isinstance(each, Reduce) for each in behind):
                return Rejection("it would be computed again for each element that it is broadcast to")
        return None

    def _starves_reduction(self, segment: Segment) -> Rejection | None:
        """Refuses to reduce a large root where it is gathered. Accumulators leave too few threads to hide its loads."""
        reductions = [x for x in segment.computed if isinstance(x, Reduce)]
        if self.gathered.isdisjoint(set(topological(reductions, segment.reads)).difference(segment.reads)):
            return None
        return Rejection("it gathers a window for each element, which would slow down the kernel that reduces it")

    def _is_too_large(self, part: _Part) -> bool:
        tensors = len(part.reads) + len(self.outputs.intersection(part.roots))
        reductions = sum(isinstance(x, Reduce) for x in part.roots)
        return part.size > MAX_VALUES or tensors > MAX_TENSORS or reductions > MAX_REDUCTIONS

    @staticmethod
    def _between(start: _Part, end: _Part, follow: Callable[[_Part], Iterable[_Part]]) -> Iterator[_Part]:
        """The parts that `follow` leads to from `start`, as far as they are ranked between the two, nearest first."""
        low, high = sorted((start.rank, end.rank))
        seen: set[_Part] = set()
        frontier = deque([start])
        while frontier:
            fresh = [part for part in follow(frontier.popleft()) if low < part.rank < high and part not in seen]
            seen.update(fresh)
            frontier += fresh
            yield from fresh
