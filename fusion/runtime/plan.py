"""A plan: a program at one set of sizes, as a list of steps on numbered slots. The inputs are the first slots."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import torch

from fusion.backends.code import KernelCode, TensorMapLayout
from fusion.backends.interface import Grid
from fusion.backends.job_table import capacity_for
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.layout import as_view
from fusion.ir.scalar import Scalar
from fusion.ir.tensor import ExternCall, Input, ResultOf, Tensor
from fusion.lowering.simt.signature import Signature
from fusion.runtime.batching import LENGTH, Batch, batched
from fusion.runtime.kernels import Lowered, kernels_for, rounded_up
from fusion.runtime.program import Fused, Program
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.partition.segmenter import library_operand
from fusion.scheduler.schedule.buffers import Buffer
from fusion.scheduler.schedule.manual.tuning import Tuning
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.target import Work
from fusion.scheduler.tma import TensorMap

Cell = TypeVar("Cell")


@dataclass(frozen=True)
class Allocate:
    """Puts a new, uninitialised tensor in a slot."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class View:
    """Puts a view of the tensor in slot `base` in another slot."""

    slot: int
    base: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Launch:
    """Launches a generated kernel on the tensors in `slots`."""

    kernel: Lowered
    code: KernelCode
    grid: Grid
    slots: tuple[int, ...]
    values: tuple[Scalar, ...]
    """The run-time scalars, in terms of the graph's symbols."""
    sizes: tuple[int, ...]
    bytes_moved: int
    bytes_written: int
    jobs: int = 1
    """The number of jobs. With a job table, `slots`, `values` and `sizes` list its columns, each of this length."""
    maps: tuple[TensorMapLayout, ...] = ()
    flops: int = 0


@dataclass(frozen=True)
class Extern:
    """A call to ATen, which allocates its own results."""

    results: tuple[int, ...]
    """The slots that receive the results."""
    op: str
    slots: tuple[int, ...]
    reason: str
    values: tuple[Scalar, ...]
    positions: tuple[int, ...] | None
    """If the op returns a tuple, the position in that tuple of each result that is used."""


@dataclass(frozen=True)
class Free:
    """Drops a temporary after its last use."""

    slot: int


Step: TypeAlias = Allocate | View | Launch | Extern | Free


@dataclass(frozen=True)
class Plan:
    """The steps of one call, and the slots that it returns."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def freeing(self, inputs: Collection[int]) -> Iterator[Step]:
        """The steps, in which each of these inputs is freed after its last use too."""
        return _with_frees(self.steps, lambda slot: slot in inputs and slot not in self.results)


def make_plan(
    program: Program,
    evaluate: Evaluator,
    *,
    few_kernels: bool = False,
    tuning: Tuning | None = None,
) -> Plan:
    """Chooses kernels and lays out memory. With `few_kernels`, each kernel is chosen for a wide range of sizes."""
    builder = _PlanBuilder(program, evaluate, few_kernels, tuning)
    for step in batched(program, lambda x: evaluate(x.numel) * x.dtype.itemsize):
        if isinstance(step, ExternCall):
            builder.call(step, program.graph.results_of(step))
        elif isinstance(step, Batch):
            builder.batch(step)
        else:
            builder.fused(step)
    results = tuple(builder.view(result.value, result.base) for result in program.results)
    kept = {*range(len(program.graph.inputs)), *results}
    return Plan(tuple(_with_frees(builder.steps, lambda slot: slot not in kept)), results)


_lower_manual = functools.lru_cache(maxsize=256)(functools.partial(Lowered, "manual"))


class _PlanBuilder:
    """Appends the steps of a plan, and tracks the slot of each stored value."""

    def __init__(
        self,
        program: Program,
        evaluate: Evaluator,
        few_kernels: bool,
        tuning: Tuning | None,
    ) -> None:
        self.layouts, self.evaluate, self.target = program.layouts, evaluate, program.target
        self.few_kernels, self.tuning = few_kernels, tuning
        self.steps: list[Step] = []
        self.slots = {x: position for position, x in enumerate(program.graph.inputs) if isinstance(x, Tensor)}
        self.free_slots = itertools.count(len(program.graph.inputs))

    def memory(self, x: Tensor) -> int:
        """The slot of a stored value, which is allocated on first use."""
        if x not in self.slots:
            self.slots[x] = self.allocate(
                self.evaluate.all(x.shape), self.evaluate.all(self.layouts[x].strides), x.dtype
            )
        return self.slots[x]

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DataType) -> int:
        self.steps.append(Allocate(slot := next(self.free_slots), shape, strides, dtype.torch_dtype))
        return slot

    def view(self, x: Tensor, base: Tensor) -> int:
        slot = self.memory(base)
        if x is base:
            return slot
        found = as_view(x, base, self.layouts[base])
        assert found is not None
        shape, strides, offset = self.evaluate.all(x.shape), self.evaluate.all(found[0]), self.evaluate(found[1])
        self.steps.append(View(view := next(self.free_slots), slot, shape, strides, offset if all(shape) else 0))
        return view

    def call(self, x: ExternCall, results: Sequence[Tensor]) -> None:
        operands = tuple(self.view(operand, library_operand(operand, self.layouts)) for operand in x.tensors)
        slots = {result: next(self.free_slots) for result in results}
        self.slots.update(slots)
        positions = tuple(result.position for result in results if isinstance(result, ResultOf)) or None
        self.steps.append(Extern(tuple(slots.values()), x.op, operands, x.reason, x.scalars, positions))

    def fused(self, step: Fused) -> None:
        sizes = self.sizes(step)
        work = step.work
        kernels = [_lower_manual(work, self.target)] if isinstance(work, Schedule) else self.kernels(work, sizes)
        workspaces: dict[Buffer, int] = {}
        for kernel in kernels:
            self.steps.append(self.launch(step, kernel, kernel.code(sizes), sizes, workspaces))
        self.settle(step)

    def batch(self, batch: Batch) -> None:
        sizes = [self.sizes(job) for job in batch.jobs]
        for job, own in zip(batch.jobs, sizes, strict=True):
            own.bind(LENGTH, own(job.work.rows.extent))  # type: ignore[union-attr]
        together = Evaluator(sizes[0].symbols() | {LENGTH: sum(own(LENGTH) for own in sizes)})
        (kernel,) = self.kernels(batch.formulas, together)
        signature = kernel.signature
        capacity = capacity_for(len(sizes), len(signature.tensors) + len(signature.values) + len(signature.sizes))
        if capacity is None:
            for job in batch.jobs:
                self.fused(job)
            return
        code = kernel.batch_code(sizes, capacity)
        jobs = list(zip(batch.jobs, sizes, strict=True))
        for start in range(0, len(jobs), capacity):
            launches = [self.launch(job, kernel, code, own, {}) for job, own in jobs[start : start + capacity]]
            self.steps.append(_side_by_side(launches))
        for job in batch.jobs:
            self.settle(job)

    def kernels(self, formulas: Work, sizes: Evaluator) -> Iterable[Lowered]:
        if self.few_kernels and isinstance(formulas, Formulas):
            sizes = rounded_up(formulas, sizes, self.target)
        return kernels_for(formulas, sizes, self.target, self.tuning)

    def sizes(self, step: Fused) -> Evaluator:
        return step.interface.sizes(self.evaluate)

    def settle(self, step: Fused) -> None:
        """Gives each value that was written in place the slot of the tensor that it overwrote, or a view of that."""
        for x, home in step.in_place.items():
            self.slots[x] = self.slots[home]
            if x.shape != home.shape or (isinstance(home, Input) and home.donated):
                shape, strides = self.evaluate.all(x.shape), self.evaluate.all(self.layouts[x].strides)
                self.steps.append(View(slot := next(self.free_slots), self.slots[home], shape, strides, 0))
                self.slots[x] = slot

    def launch(
        self, step: Fused, kernel: Lowered, code: KernelCode, sizes: Evaluator, workspaces: dict[Buffer, int]
    ) -> Launch:
        """Makes the launch of a kernel, after it has allocated the kernel's outputs and workspaces."""
        scalars, tensors, signature = step.interface.scalars, step.interface.tensors, kernel.signature

        def slot(buffer: Buffer) -> int:
            if buffer.name in tensors:
                return self.memory(tensors[buffer.name])
            if buffer not in workspaces:
                workspaces[buffer] = self.allocate((sizes(buffer.size),), (1,), buffer.dtype)
            return workspaces[buffer]

        def footprint(buffer: Buffer) -> int:
            elements = sizes(buffer.size)
            return min(elements, self.evaluate(tensors[buffer.name].numel)) if buffer.name in tensors else int(elements)

        x, y, z = sizes.all(signature.grid)
        slots, values = tuple(map(slot, signature.tensors)), tuple(scalars[name] for name in signature.values)
        points = math.inf if signature.maps else max(sizes(stage.nest.volume) for stage in kernel.schedule.stages)
        read, written = (
            sum(int(min(footprint(buffer), points)) * buffer.dtype.itemsize for buffer in buffers)
            for buffers in (signature.read, signature.written)
        )
        maps = map_layouts(signature, sizes)
        extents = sizes.all(signature.sizes)
        flops = 2 * math.prod(sizes.all(kernel.schedule.multiply_adds))
        return Launch(kernel, code, (x, y, z), slots, values, extents, read + written, written, maps=maps, flops=flops)


def map_layouts(signature: Signature, sizes: Evaluator) -> tuple[TensorMapLayout, ...]:
    """A kernel's tensor maps at these sizes, which lack only their tensors' addresses."""
    return tuple(_map_layout(each, signature.tensors.index(each.view.buffer), sizes) for each in signature.maps)


def _map_layout(tensor_map: TensorMap, tensor: int, sizes: Evaluator) -> TensorMapLayout:
    view, itemsize = tensor_map.view, tensor_map.view.buffer.dtype.itemsize
    extents, strides = sizes.all(x.extent for x in view.dims), sizes.all(x.stride * itemsize for x in view.dims[1:])
    start = sizes(view.start) * itemsize
    if max(extents) >= 1 << 31:
        raise RuntimeError(f"the tensors are too large: TMA cannot address {max(extents)} elements in one dim")
    return TensorMapLayout(tensor, start, itemsize, extents, strides, tensor_map.box, tensor_map.rounds_to_tf32)


def _side_by_side(jobs: Sequence[Launch]) -> Launch:
    """Merges launches of one kernel into one, in which the blocks of each job follow those of the job before."""
    assert all(job.grid[1:] == (1, 1) for job in jobs)
    *first_blocks, blocks = itertools.accumulate((job.grid[0] for job in jobs), initial=0)
    slots = _by_column([job.slots for job in jobs])
    values = _by_column([job.values for job in jobs])
    sizes = (*_by_column([job.sizes for job in jobs]), *first_blocks)
    moved, written = sum(job.bytes_moved for job in jobs), sum(job.bytes_written for job in jobs)
    return Launch(jobs[0].kernel, jobs[0].code, (blocks, 1, 1), slots, values, sizes, moved, written, len(jobs))


def _by_column(rows: Sequence[tuple[Cell, ...]]) -> tuple[Cell, ...]:
    return tuple(itertools.chain.from_iterable(zip(*rows, strict=True)))


def _with_frees(steps: Sequence[Step], dies: Callable[[int], bool]) -> Iterator[Step]:
    """Frees each slot that `dies` after its last use."""
    used = [
        (step.base,) if isinstance(step, View) else step.slots if isinstance(step, Launch | Extern) else ()
        for step in steps
    ]
    last_use = {slot: number for number, slots in enumerate(used) for slot in slots}
    for number, (step, slots) in enumerate(zip(steps, used, strict=True)):
        yield step
        done = (slot for slot in dict.fromkeys(slots) if last_use[slot] == number)
        yield from map(Free, filter(dies, done))
