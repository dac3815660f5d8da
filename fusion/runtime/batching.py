"""Horizontal fusion: batches independent pointwise segments that differ only in length, so that they share a launch."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from dataclasses import dataclass, field, replace

from fusion.ir.arithmetic import Rewriter
from fusion.ir.scalar import ONE, Scalar, node, symbol
from fusion.ir.tensor import ExternCall, Input, Tensor
from fusion.runtime.program import Fused, Program
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu import pointwise
from fusion.scheduler.schedule.buffers import Buffer
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.nest import Axis

LENGTH = symbol("length", low=1)
"""The number of points in one job."""
HELD_BYTES = 32 << 20
"""The most temporary memory that batching may allocate early or free late. Larger work hides its own launch cost."""
OPEN_BATCHES = 4
"""The number of recent batches with the same formulas that a segment may join."""


@dataclass(frozen=True)
class Batch:
    """Pointwise segments that run as the jobs of one launch."""

    formulas: Formulas
    """What each job computes, over `LENGTH` points."""
    jobs: Sequence[Fused]


def batched(program: Program, nbytes: Callable[[Tensor], int]) -> Iterator[Fused | ExternCall | Batch]:
    """Yields the program's work with batches in place of their jobs, in an order that respects dependencies."""
    outlines = [_outline(step, program) for step in program.steps]
    repeated = {outline for outline, count in Counter(outlines).items() if outline is not None and count > 1}
    if not repeated:
        yield from program.steps
        return
    order = _Order(program, nbytes)
    for position, (step, outline) in enumerate(zip(program.steps, outlines, strict=True)):
        order.add(step, position, _at_any_length(step.work) if outline in repeated else None)  # type: ignore[union-attr]
    for group in sorted(order.groups, key=lambda group: group.position):
        jobs = [step for step in group.steps if isinstance(step, Fused)]
        yield Batch(group.formulas, jobs) if group.formulas and len(jobs) > 1 else group.steps[0]


def _outline(step: Fused | ExternCall, program: Program) -> Hashable | None:
    """A cheap key that segments must share to be batched. None unless a GPU's pointwise scheduler runs this one."""
    if isinstance(step, ExternCall) or not isinstance(step.work, Formulas):
        return None
    if program.target.scheduler_for(step.work) is not pointwise:
        return None
    return len(step.interface.tensors), *((store.buffer.dtype, store.value.op) for store in step.work.stores)


@functools.lru_cache(maxsize=1024)
def _at_any_length(formulas: Formulas) -> Formulas:
    """The same formulas over `LENGTH` points, so that those which differ only in length compare equal."""
    length = formulas.rows.extent
    if length is ONE:  # There is no index left to run over a longer length.
        return replace(formulas, row_dims=())
    rows = Axis(formulas.rows.name, LENGTH)

    def resized(buffer: Buffer) -> Buffer:
        return replace(buffer, size=LENGTH) if buffer.size is length else buffer

    def resize_load(x: Scalar) -> Scalar | None:
        return node(x.op, x.args, x.dtype, resized(x.attr)) if x.op == "load" else None

    rewrite = Rewriter({formulas.rows.index: rows.index}, resize_load)
    stores = tuple(Store(resized(each.buffer), rewrite(each.offset), rewrite(each.value)) for each in formulas.stores)
    return Formulas(rows, formulas.columns, stores)


@dataclass(eq=False)
class _Group:
    """The segments of one future batch, or a single piece of work that is not batched."""

    position: int
    formulas: Formulas | None
    steps: list[Fused | ExternCall] = field(default_factory=list)
    is_awaited: bool = False
    """True if another group must run after this one."""
    early_bytes: int = 0
    """The bytes of temporaries that are allocated sooner because their segments moved up to this group."""
    read_bytes: int = 0
    """The bytes of temporaries that this group reads, which are freed later if it moves down."""


class _Order:
    """Forms groups in program order. A segment moves up to a matching group, or that group moves down to it."""

    def __init__(self, program: Program, nbytes: Callable[[Tensor], int]) -> None:
        self.access, self.nbytes = program.access, nbytes
        self.results = {result.base for result in program.results}
        self.groups: list[_Group] = []
        self.of_kind: dict[Formulas, list[_Group]] = defaultdict(list)
        self.writer: dict[Tensor, _Group] = {}
        self.readers: dict[Tensor, set[_Group]] = defaultdict(set)

    def add(self, step: Fused | ExternCall, position: int, formulas: Formulas | None) -> None:
        touched, written, _ = self.access(step)
        awaited = {self.writer[x] for x in touched if x in self.writer}.union(*(self.readers[x] for x in written))
        for each in awaited:
            each.is_awaited = True
        group = self._join(formulas, position, awaited, written) if formulas else None
        if group is None:
            self.groups.append(group := _Group(position, formulas))
            if formulas:
                self.of_kind[formulas].append(group)
        group.steps.append(step)
        group.read_bytes += self._temporary_bytes(touched - written)
        for x in touched:
            self.readers[x].add(group)
        for x in written:
            self.writer[x], self.readers[x] = group, set()

    def _join(self, formulas: Formulas, position: int, awaited: set[_Group], written: Set[Tensor]) -> _Group | None:
        ready = max((each.position for each in awaited), default=-1)
        allocated = self._temporary_bytes({x for x in written if x not in self.writer})
        for group in self.of_kind[formulas][-OPEN_BATCHES:]:
            if ready < group.position and group.early_bytes + allocated <= HELD_BYTES:
                group.early_bytes += allocated
                return group
            if ready > group.position and not group.is_awaited and group.read_bytes <= HELD_BYTES:
                group.position = position
                return group
        return None

    def _temporary_bytes(self, tensors: Set[Tensor]) -> int:
        return sum(self.nbytes(x) for x in tensors if not isinstance(x, Input) and x not in self.results)
