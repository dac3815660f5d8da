"""Finds the work that matmuls which stream do for themselves, in a prologue, so that their A is never stored.

Every CTA of every such matmul repeats its prologue. That is worth a launch only for a few short rows and a few loads,
as a norm has. Elementwise work that an earlier kernel can finish, such as SwiGLU or a residual's sum, stays there.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass

from fusion.ir.graph import Graph, topological
from fusion.ir.index import flatten, product, unflatten
from fusion.ir.movement import VIEWS, Index, view_base
from fusion.ir.scalar import ONE, Scalar, find
from fusion.ir.tensor import Assert, Copy, Full, Gather, Input, Iota, Matmul, Pointwise, Reduce, ResultOf, Tensor
from fusion.scheduler.formulas import Unfit
from fusion.scheduler.gemm.operands import origin
from fusion.scheduler.gemm.prologue import PrologueWriter
from fusion.scheduler.partition.instructions import SLOW_OPS
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, load
from fusion.scheduler.schedule.computes import expressions
from fusion.scheduler.schedule.nest import Axis

MOST_BYTES = 32 << 10
"""The most shared memory that the rows of a computed A may take."""
MOST_LOADS = 4
"""The most loads that vary along K, such as those of a LayerNorm's input, weight and bias."""
MOST_VALUES = 96
MOST_STATISTICS = 4


@dataclass(frozen=True)
class Prologue:
    """How a matmul computes its A."""

    computed: tuple[Tensor, ...]
    reads: tuple[Tensor, ...]
    """The values that must be in memory for it."""

    @staticmethod
    def between(a: Tensor, in_memory: Container[Tensor]) -> Prologue:
        nodes = list(topological([a], in_memory))
        return Prologue(tuple(x for x in nodes if x not in in_memory), tuple(x for x in nodes if x in in_memory))


def find_prologues(
    graph: Graph, operands: Iterable[Tensor], stored: Iterable[Tensor], results: Container[Tensor] = ()
) -> dict[Tensor, Prologue]:
    """The prologue of each of the `operands`, the As of matmuls that stream. If no other pays, it only reads a view.

    `stored` has the values that are in memory for other reasons, and `results` the inputs that stand for matmuls.
    """
    views = {a: Prologue.between(a, [view_base(a)]) for a in operands}
    stored, candidates = set(stored), list(views)
    while candidates:
        private = _private_values(graph, candidates, stored)
        in_memory = {x for x in graph.nodes if x not in private and (x in stored or not _is_free_to_repeat(x))}
        found = {a: _prologue(a, in_memory) for a in candidates}
        declined = {a for a, prologue in found.items() if not _pays(a, prologue, stored, results)}
        if not declined:
            return views | found
        stored.update(map(view_base, declined))
        candidates = [a for a in candidates if a not in declined]
    return views


def only_in_prologues(graph: Graph, prologues: Collection[Prologue], stored: Iterable[Tensor]) -> set[Tensor]:
    """The values that no kernel needs, apart from the prologues that compute them."""
    computed = {x for each in prologues for x in each.computed}.difference(stored)
    found: set[Tensor] = set()
    for x in reversed(graph.nodes if prologues else ()):
        if x in computed and all(user in found or isinstance(user, Matmul) for user in graph.users[x]):
            found.add(x)
    return found


def _private_values(graph: Graph, operands: Iterable[Tensor], stored: Container[Tensor]) -> Container[Tensor]:
    """The values that a prologue could compute, and that lead only to `operands` which hold one and the same value.

    A residual stream is thus not private, as it leads to the norm of every later layer.
    """
    ends = {a: _subject(a) for a in operands}
    owners: dict[Tensor, Tensor] = {}
    for x in reversed(graph.nodes):
        found = {ends.get(x) if isinstance(user, Matmul) else owners.get(user) for user in graph.users[x]}
        found.update([ends[x]] if x in ends else [])
        if len(found) == 1 and (owner := found.pop()) is not None and x not in stored and _can_compute(x):
            owners[x] = owner
    return owners


def _subject(a: Tensor) -> Tensor:
    """The value that `a` only rearranges, repeats or picks from."""
    while isinstance(a, (Copy, Gather, *VIEWS)):
        a = a.source
    return a


def _can_compute(x: Tensor) -> bool:
    if isinstance(x, Pointwise):
        return not isinstance(x, Assert) and x.op not in SLOW_OPS
    return not x.boundary if isinstance(x, Copy) else isinstance(x, (Reduce, Gather, Full, Iota, *VIEWS))


def _is_free_to_repeat(x: Tensor) -> bool:
    widens = isinstance(x, Pointwise) and x.op == "cast" and x.dtype.itemsize > x.source.dtype.itemsize
    return widens or isinstance(x, (Full, Iota, *VIEWS))


def _prologue(a: Tensor, in_memory: set[Tensor]) -> Prologue:
    """The input of a norm is read from memory, even if nothing else needs it. It is loaded more than once."""
    widest, after_reduction = Prologue.between(a, in_memory), set[Tensor]()
    for x in widest.computed:
        if isinstance(x, Reduce) or not after_reduction.isdisjoint(x.tensors):
            after_reduction.add(x)
    first = (x for x in widest.computed if isinstance(x, Reduce) and x.source not in after_reduction)
    return Prologue.between(a, {*widest.reads, *(origin(x.source, widest.reads) for x in first)})


def _pays(a: Tensor, prologue: Prologue, stored: Container[Tensor], results: Container[Tensor]) -> bool:
    rows_bytes = a.shape[-2] * a.shape[-1] * a.dtype.itemsize
    if not rows_bytes.is_constant or rows_bytes.value > MOST_BYTES or len(prologue.computed) > MOST_VALUES:
        return False
    if view_base(a) in prologue.reads:
        return False
    are_there = all(x in stored or (isinstance(x, Input | ResultOf) and x not in results) for x in prologue.reads)
    return (are_there or any(isinstance(x, Reduce) for x in prologue.computed)) and _is_cheap(a, prologue)


def _is_cheap(a: Tensor, prologue: Prologue) -> bool:
    """Whether it has a formula, with few loads and few reductions."""
    batch, row, k = Axis("batch", product(a.shape[:-2])), Axis("row", a.shape[-2]), Axis("k", a.shape[-1])

    def stored(x: Tensor, index: Index, guard: Scalar) -> Scalar:
        return load(Buffer(f"in{prologue.reads.index(x)}", x.dtype, GLOBAL, ONE), flatten(index, x.shape), guard)

    writer = PrologueWriter(k, prologue.reads, stored, lambda x: x)
    try:
        value = writer.element(a, (*unflatten(batch.index, a.shape[:-2]), row.index, k.index))
    except Unfit:
        return False
    loads = [x for x in find("load", [value, *expressions(writer.statistics)]) if k.index in x.variables]
    return len(loads) <= MOST_LOADS and len(writer.statistics) <= MOST_STATISTICS
