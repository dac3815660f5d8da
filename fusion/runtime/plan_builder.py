"""Makes the plan of a program: chooses its kernels for the sizes, and lays out its memory."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from fusion.backends.code import KernelCode, TensorMapLayout
from fusion.backends.job_table import capacity_for
from fusion.ir.arithmetic import Rewriter
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.layout import as_view
from fusion.ir.passes.specialize import Specialization
from fusion.ir.scalar import ONE, ZERO, Scalar
from fusion.ir.tensor import ExternCall, Input, ResultOf, Tensor
from fusion.lowering.simt.signature import Signature
from fusion.runtime.batching import LENGTH, Batch, batched
from fusion.runtime.invariants import Invariant, WatchedSizes, ends_of_octaves, octave, size_range
from fusion.runtime.kernels import Lowered, kernels_for, kernels_with, rounded_up
from fusion.runtime.plan import Allocate, Extern, Launch, Plan, Step, Symbolic, View, rewritten, with_frees
from fusion.runtime.program import Fused, Program
from fusion.runtime.siblings import Siblings, as_one_launch, with_siblings
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.partition.segmenter import library_operand
from fusion.scheduler.schedule.buffers import Buffer
from fusion.scheduler.schedule.manual.stages import ManualKernels
from fusion.scheduler.schedule.manual.tuning import Tuning
from fusion.scheduler.target import Work
from fusion.scheduler.tma import TensorMap

Cell = TypeVar("Cell")
Winners: TypeAlias = Callable[[Work, Evaluator], Hashable]
"""Gives the parameters that measured tuning has found for work at some sizes, or None for its scheduler's choice."""
TMA_EXTENTS = 1 << 31


def make_plan(
    program: Program,
    evaluate: Evaluator,
    *,
    for_class: Specialization | None = None,
    tuning: Tuning | None = None,
    winners: Winners | None = None,
) -> Plan:
    """Chooses kernels and lays out memory. With `for_class`, the plan is for a wide range of that class's sizes."""
    builder = _PlanBuilder(program, evaluate, for_class is not None, tuning, winners)
    work = list(batched(program, lambda x: evaluate(x.numel) * x.dtype.itemsize))
    for step in with_siblings(work, program, evaluate, few_kernels=builder.few_kernels):
        if isinstance(step, ExternCall):
            builder.call(step, program.graph.results_of(step))
        elif isinstance(step, Batch):
            builder.batch(step)
        elif isinstance(step, Siblings):
            builder.siblings(step)
        else:
            builder.fused(step)
    results = tuple(builder.view(result.value, result.base) for result in program.results)
    kept = {*range(len(program.graph.inputs)), *results}
    steps = tuple(with_frees(builder.steps, lambda slot: slot not in kept))
    return Plan(steps, results, size_range(for_class, builder.invariants, builder.fixed) if for_class else None)


_lower_manual = functools.lru_cache(maxsize=256)(functools.partial(Lowered, "manual"))


class _PlanBuilder:
    """Appends the steps of a plan, and tracks the slot of each stored value."""

    def __init__(
        self,
        program: Program,
        evaluate: Evaluator,
        few_kernels: bool,
        tuning: Tuning | None,
        winners: Winners | None,
    ) -> None:
        self.layouts, self.evaluate, self.target = program.layouts, evaluate, program.target
        self.few_kernels, self.tuning, self.winners = few_kernels, tuning, winners
        self.steps: list[Step] = []
        self.invariants: list[Invariant] = []
        self.fixed: list[Scalar] = []
        self.slots = {x: position for position, x in enumerate(program.graph.inputs) if isinstance(x, Tensor)}
        self.free_slots = itertools.count(len(program.graph.inputs))

    def memory(self, x: Tensor) -> int:
        """The slot of a stored value, which is allocated on first use."""
        if x not in self.slots:
            self.slots[x] = self.allocate(x.shape, self.layouts[x].strides, x.dtype)
        return self.slots[x]

    def allocate(self, shape: tuple[Scalar, ...], strides: tuple[Scalar, ...], dtype: DataType) -> int:
        slot, numbers = next(self.free_slots), self.evaluate.all
        self.steps.append(Allocate(slot, numbers(shape), numbers(strides), dtype.torch_dtype, (shape, strides)))
        return slot

    def view(self, x: Tensor, base: Tensor) -> int:
        slot = self.memory(base)
        if x is base:
            return slot
        found = as_view(x, base, self.layouts[base])
        assert found is not None
        return self.strided(slot, x.shape, *found)

    def strided(self, base: int, shape: tuple[Scalar, ...], strides: tuple[Scalar, ...], offset: Scalar) -> int:
        """The slot of a new view of the tensor in slot `base`."""
        slot, numbers = next(self.free_slots), self.evaluate.all
        offset = offset if all(numbers(shape)) else ZERO
        self.steps.append(
            View(slot, base, numbers(shape), numbers(strides), self.evaluate(offset), (shape, strides, offset))
        )
        return slot

    def call(self, x: ExternCall, results: Sequence[Tensor]) -> None:
        operands = tuple(self.view(operand, library_operand(operand, self.layouts)) for operand in x.tensors)
        slots = {result: next(self.free_slots) for result in results}
        self.slots.update(slots)
        positions = tuple(result.position for result in results if isinstance(result, ResultOf)) or None
        orders = tuple(map(self.layouts.order, results))
        self.steps.append(Extern(tuple(slots.values()), x.op, operands, x.reason, x.scalars, positions, orders))

    def fused(self, step: Fused) -> None:
        sizes = self.sizes(step)
        work = step.work
        in_graph = self.in_graph(step)
        if isinstance(work, ManualKernels):
            kernels = [_lower_manual(schedule, self.target) for schedule in work.schedules]
        else:
            kernels = self.kernels(work, sizes, in_graph, self.winners and self.winners(work, sizes))
        if step.fallback and _rereads_overwritten(step, kernels):
            self.fused(step.fallback)
            return
        workspaces: dict[Buffer, int] = {}
        for kernel in kernels:
            self.steps.append(self.launch(step, kernel, kernel.code(sizes), sizes, workspaces))
        self.settle(step)

    def batch(self, batch: Batch) -> None:
        sizes = [self.sizes(job) for job in batch.jobs]
        for job, own in zip(batch.jobs, sizes, strict=True):
            own.bind(LENGTH, own(job.work.rows.extent))  # type: ignore[union-attr]
        together = Evaluator(sizes[0].symbols() | {LENGTH: sum(own(LENGTH) for own in sizes)})
        total = (
            sum((self.in_graph(job, is_job=True)(LENGTH) for job in batch.jobs), ZERO) if self.few_kernels else LENGTH
        )
        (kernel,) = self.kernels(batch.formulas, together, Rewriter(batch.jobs[0].interface.scalars | {LENGTH: total}))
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

    def siblings(self, siblings: Siblings) -> None:
        """Launches the GEMMs together, and then any kernel that finishes the work of one."""
        together, later, is_wide = list[Launch](), list[Launch](), False
        for step, config in siblings.members:
            work, sizes, workspaces = step.work, self.sizes(step), dict[Buffer, int]()
            assert isinstance(work, Formulas)
            chosen_for = rounded_up(work, sizes, self.target) if self.few_kernels else sizes
            gemm, *rest = kernels_with(work, config, chosen_for, self.target)
            is_wide |= gemm.signature.needs_wide_indices(sizes)
            together.append(self.launch(step, gemm, gemm.code(sizes), sizes, workspaces))
            later += (self.launch(step, each, each.code(sizes), sizes, workspaces) for each in rest)
        self.steps += (as_one_launch(together, wide_indices=is_wide), *later)
        for step, _ in siblings.members:
            self.settle(step)

    def kernels(self, formulas: Work, sizes: Evaluator, in_graph: Rewriter, winner: Hashable = None) -> list[Lowered]:
        def chosen_for(given: Evaluator) -> list[Lowered]:
            # The default is scheduled in any case, as the sizes that it asks for bound a winner's class too.
            default = list(kernels_for(formulas, given, self.target, self.tuning))
            return default if winner is None else list(kernels_with(formulas, winner, given, self.target))

        if not self.few_kernels:
            return chosen_for(sizes)
        self.invariants += (Invariant(octave, (in_graph(x),)) for x in sizes.symbols())
        if isinstance(formulas, Formulas):
            return chosen_for(rounded_up(formulas, sizes, self.target))
        kernels = chosen_for(watched := WatchedSizes(sizes))
        self.invariants += (Invariant(f, rewritten(operands, in_graph)) for f, operands in watched.invariants)
        return kernels

    def in_graph(self, step: Fused, *, is_job: bool = False) -> Rewriter:
        """Rewrites an expression of a kernel's sizes in terms of the graph's symbols."""
        scalars = step.interface.scalars
        length = {LENGTH: Rewriter(scalars)(step.work.rows.extent)} if is_job else {}  # type: ignore[union-attr]
        return Rewriter(scalars | length)

    def sizes(self, step: Fused) -> Evaluator:
        return step.interface.sizes(self.evaluate)

    def settle(self, step: Fused) -> None:
        """Gives each value that was written in place the slot of the tensor that it overwrote, or a view of that."""
        for x, home in step.in_place.items():
            self.slots[x] = self.slots[home]
            if x.shape != home.shape or (isinstance(home, Input) and home.donated):
                self.slots[x] = self.strided(self.slots[home], x.shape, self.layouts[x].strides, ZERO)

    def launch(
        self, step: Fused, kernel: Lowered, code: KernelCode, sizes: Evaluator, workspaces: dict[Buffer, int]
    ) -> Launch:
        """Makes the launch of a kernel, after it has allocated the kernel's outputs and workspaces."""
        scalars, tensors, signature = step.interface.scalars, step.interface.tensors, kernel.signature
        in_graph = self.in_graph(step, is_job=code.table is not None)

        def slot(buffer: Buffer) -> int:
            if buffer.name in tensors:
                return self.memory(tensors[buffer.name])
            if buffer not in workspaces:
                workspaces[buffer] = self.allocate((in_graph(buffer.size),), (ONE,), buffer.dtype)
            return workspaces[buffer]

        def footprint(buffer: Buffer) -> int:
            elements = sizes(buffer.size)
            return min(elements, self.evaluate(tensors[buffer.name].numel)) if buffer.name in tensors else int(elements)

        x, y, z = sizes.all(signature.grid)
        slots, values = tuple(map(slot, signature.tensors)), tuple(scalars[name] for name in signature.values)
        reads_whole = signature.maps or kernel.schedule.operands
        points = math.inf if reads_whole else max(sizes(stage.nest.volume) for stage in kernel.schedule.stages)
        read, written = (
            sum(
                int(min(footprint(buffer), points * kernel.accesses[buffer])) * buffer.dtype.itemsize
                for buffer in buffers
            )
            for buffers in (signature.read, signature.written)
        )
        maps = map_layouts(signature, sizes)
        extents = sizes.all(signature.sizes)
        flops = 2 * math.prod(sizes.all(kernel.schedule.multiply_adds))
        symbolic = self.geometry(signature, sizes, in_graph) if self.few_kernels else ()
        moved = read + written
        return Launch(
            kernel, code, (x, y, z), slots, values, extents, moved, written, maps=maps, flops=flops, symbolic=symbolic
        )

    def geometry(self, signature: Signature, sizes: Evaluator, in_graph: Rewriter) -> Symbolic:
        """The geometry of a launch at any size. It notes the limits that those sizes must stay within."""
        grid, extents, maps = rewritten(
            (signature.grid, signature.sizes, tuple(map(_map_geometry, signature.maps))), in_graph
        )
        limits = zip(grid, self.target.device.max_grid, strict=True)
        self.invariants += (Invariant(operator.gt, each) for each in limits)
        self.invariants += (Invariant(operator.lt, (x, TMA_EXTENTS)) for _, dims, _ in maps for x in dims)
        varying = list(map(in_graph, sizes.symbols()))
        self.invariants += (Invariant(octave, (x,)) for x in varying)
        if varying and signature.needs_wide_indices(*ends_of_octaves(sizes)) != signature.needs_wide_indices(sizes):
            self.fixed += varying
        return grid, extents, maps


def _rereads_overwritten(step: Fused, kernels: Sequence[Lowered]) -> bool:
    """Whether one of a step's kernels reads an input that an earlier one has overwritten."""
    homes = {name for name, x in step.interface.tensors.items() if x in step.in_place.values()}
    overwritten: set[str] = set()
    for kernel in kernels:
        if not overwritten.isdisjoint(buffer.name for buffer in kernel.signature.read):
            return True
        overwritten |= homes.intersection(buffer.name for buffer in kernel.signature.written)
    return False


def map_layouts(signature: Signature, sizes: Evaluator) -> tuple[TensorMapLayout, ...]:
    """A kernel's tensor maps at these sizes, which lack only their tensors' addresses."""
    return tuple(_map_layout(each, signature.tensors.index(each.view.buffer), sizes) for each in signature.maps)


def _map_geometry(tensor_map: TensorMap) -> Symbolic:
    """The start in bytes, the extents, and the strides in bytes of all dims but the first."""
    view, itemsize = tensor_map.view, tensor_map.view.buffer.dtype.itemsize
    return view.start * itemsize, tuple(x.extent for x in view.dims), tuple(x.stride * itemsize for x in view.dims[1:])


def _map_layout(tensor_map: TensorMap, tensor: int, sizes: Evaluator) -> TensorMapLayout:
    offset, *dims = _map_geometry(tensor_map)
    start, (extents, strides), itemsize = sizes(offset), map(sizes.all, dims), tensor_map.view.buffer.dtype.itemsize
    if max(extents) >= TMA_EXTENTS:
        raise RuntimeError(f"the tensors are too large: TMA cannot address {max(extents)} elements in one dim")
    modes = tensor_map.rounds_to_tf32, tensor_map.is_swizzled
    return TensorMapLayout(tensor, start, itemsize, extents, strides, tensor_map.box, *modes)


def _side_by_side(jobs: Sequence[Launch]) -> Launch:
    """Merges launches of one kernel into one, in which the blocks of each job follow those of the job before."""
    assert all(job.grid[1:] == (1, 1) for job in jobs)
    blocks, sizes = _joined([(job.grid, job.sizes) for job in jobs], 0)
    slots = _by_column([job.slots for job in jobs])
    values = _by_column([job.values for job in jobs])
    moved, written = sum(job.bytes_moved for job in jobs), sum(job.bytes_written for job in jobs)
    merged = Launch(jobs[0].kernel, jobs[0].code, (blocks, 1, 1), slots, values, sizes, moved, written, len(jobs))
    if not jobs[0].symbolic:
        return merged
    blocks, sizes = _joined([job.symbolic for job in jobs], ZERO)
    return replace(merged, symbolic=((blocks, ONE, ONE), sizes, ()))


def _joined(jobs: Sequence[tuple[Any, ...]], zero: Cell) -> tuple[Any, tuple[Any, ...]]:
    """The blocks of all the jobs, and the table's fixed columns. Each job is its grid and its sizes."""
    *first_blocks, blocks = itertools.accumulate((grid[0] for grid, *_ in jobs), initial=zero)
    return blocks, (*_by_column([job[1] for job in jobs]), *first_blocks)


def _by_column(rows: Sequence[tuple[Cell, ...]]) -> tuple[Cell, ...]:
    return tuple(itertools.chain.from_iterable(zip(*rows, strict=True)))
