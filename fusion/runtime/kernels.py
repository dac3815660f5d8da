"""From formulas to loaded kernels: schedule, lower, print and compile, each cached by its input."""

from __future__ import annotations

import functools
import os
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusion._forks import delaying_forks, fork_safe_lock
from fusion.backends.code import KernelCode
from fusion.backends.interface import CodegenTarget, Jit, LoadedKernel
from fusion.ir.arithmetic import symbols
from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import Scalar, find
from fusion.lowering import lower
from fusion.lowering.simt.signature import signature_of
from fusion.runtime.caches import Bounded
from fusion.runtime.disk import read_binary, write_binary
from fusion.runtime.fingerprints import digest
from fusion.runtime.stats import COUNTS
from fusion.scheduler.access import ceil_div
from fusion.scheduler.cpu import inner as cpu_inner
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu import inner, inner_outer, mixed_layouts
from fusion.scheduler.schedule.buffers import Buffer
from fusion.scheduler.schedule.computes import expressions
from fusion.scheduler.schedule.describe import describe, short_name
from fusion.scheduler.schedule.manual.tuning import Tuning
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Scheduler, TopOfRange, Work


class Lowered:
    """A kernel as kernel IR. Its source is printed on demand, with 32-bit or 64-bit indices as the sizes need."""

    def __init__(self, scheduler: str, schedule: Schedule, target: CodegenTarget, params: Hashable = None) -> None:
        self.scheduler, self.schedule, self.target, self.params = scheduler, schedule, target, params
        self.kernel = lower(schedule, target.simt_passes)
        self.signature = signature_of(self.kernel)
        self._code: dict[tuple[bool, int | None], KernelCode] = {}

    @functools.cached_property
    def accesses(self) -> Mapping[Buffer, int]:
        """The most elements of each buffer that one point of the domain reads or writes."""
        computes = [compute for stage in self.schedule.stages for compute in stage.computes]
        loads = Counter(x.attr for x in find("load", expressions(computes)))
        return {buffer: max(loads[buffer], 1) for buffer in self.signature.tensors}

    @property
    def comment(self) -> str:
        return f"{describe(self.schedule)}\nSchedule ({self.scheduler}): {self.schedule.summary}."

    def code(self, sizes: Evaluator) -> KernelCode:
        return self._printed(self.signature.needs_wide_indices(sizes), None)

    def batch_code(self, jobs: Iterable[Evaluator], capacity: int) -> KernelCode:
        """The code that runs jobs of these sizes, up to `capacity` of them in a launch."""
        return self._printed(any(map(self.signature.needs_wide_indices, jobs)), capacity)

    def _printed(self, wide: bool, capacity: int | None) -> KernelCode:
        if (wide, capacity) not in self._code:
            name = f"fusion_{'batched_' * (capacity is not None)}{self.scheduler}_{short_name(self.schedule)}"
            comment = self.comment + f" One launch runs up to {capacity} independent jobs." * (capacity is not None)
            self._code[wide, capacity] = self.target.printer(
                self.kernel, self.signature, name, comment, wide_indices=wide, capacity=capacity
            )
        return self._code[wide, capacity]


@functools.lru_cache(maxsize=256)
def code_of_siblings(kernels: tuple[Lowered, ...], wide_indices: bool) -> KernelCode:
    """The code that runs each of these kernels in blocks of its own."""
    first = kernels[0]
    assert first.target.siblings_printer is not None
    parts = [(each.kernel, each.signature, each.comment) for each in kernels]
    name = f"fusion_sibling_{first.scheduler}s_{short_name(first.schedule)}"
    return first.target.siblings_printer(parts, name, wide_indices=wide_indices)


def kernels_with(formulas: Work, params: Hashable, sizes: Evaluator, target: CodegenTarget) -> Iterator[Lowered]:
    """The kernels that compute `formulas` with these parameters of its scheduler, in launch order."""
    scheduler = scheduler_of(formulas, target)
    return _in_order(*_schedule(scheduler.NAME, scheduler.schedule, formulas, params, target), sizes, target)


def kernels_for(
    formulas: Work, sizes: Evaluator, target: CodegenTarget, tuning: Tuning | None = None
) -> Iterator[Lowered]:
    """The kernels that compute `formulas`, in launch order. `tuning` overrides the heuristics for the first."""
    if tuning and isinstance(formulas, Formulas):
        scheduler, params = tuning.scheduler(formulas, target), tuning.params(formulas, sizes, target)
    else:
        params = (scheduler := scheduler_of(formulas, target)).choose(formulas, sizes, target)
    kernel, others = _schedule(scheduler.NAME, scheduler.schedule, formulas, params, target)
    while not tuning and kernel is not None and kernel.signature.shared_bytes > target.device.shared_bytes:
        if params == (params := scheduler.shrink(params)):
            raise RuntimeError(f"the {kernel.scheduler} kernel does not fit the shared memory of {target.device.name}")
        kernel, others = _schedule(scheduler.NAME, scheduler.schedule, formulas, params, target)
    return _in_order(kernel, others, sizes, target)


def _in_order(kernel: Lowered | None, others: Scheduled, sizes: Evaluator, target: CodegenTarget) -> Iterator[Lowered]:
    for earlier in others.before:
        yield from kernels_for(earlier, sizes, target)
    if kernel is not None:
        yield kernel
    for later in others.rest:
        yield from kernels_for(later, sizes, target)


def rounded_up(formulas: Formulas, sizes: Evaluator, target: CodegenTarget) -> Evaluator:
    """Rounds each size up to a power of 16, so that one kernel serves all the sizes below it.

    That would leave most threads idle along a reduced row or in a GEMM tile, so those sizes round up to a power of 4.
    """
    reduces_rows = scheduler_of(formulas, target) in (inner, inner_outer, mixed_layouts, cpu_inner)
    along_row = symbols(formulas.columns.extent) if reduces_rows else ()

    def top(size: Scalar, value: Any) -> int:
        step = 2 if size in along_row or formulas.contraction else 4
        return 1 << ceil_div((max(int(value), 1) - 1).bit_length(), step) * step

    return TopOfRange((size, top(size, value)) for size, value in sizes.symbols().items())


def scheduler_of(formulas: Work, target: CodegenTarget) -> Scheduler[Any]:
    """The scheduler of formulas that the segmenter has accepted."""
    scheduler = target.scheduler_for(formulas)
    assert not isinstance(scheduler, Rejection), scheduler
    return scheduler


@functools.lru_cache(maxsize=1024)
def _schedule(
    name: str,
    schedule: Callable[[Any, Any], Scheduled],
    formulas: Work,
    params: Hashable,
    target: CodegenTarget,
) -> tuple[Lowered | None, Scheduled]:
    scheduled = schedule(formulas, params)
    kernel = None if scheduled.kernel is None else Lowered(name, scheduled.kernel, target, params)
    return kernel, scheduled


class Binary(NamedTuple):
    """A kernel's machine code, and its identity in the disk cache."""

    identity: str
    contents: bytes


@dataclass(eq=False)
class Compiled:
    """A kernel's binary, which is loaded on first use."""

    jit: Jit
    code: KernelCode
    identity: str
    binary: bytes
    build_ms: float

    @functools.cached_property
    def loaded(self) -> LoadedKernel:
        return self.jit.load(self.binary, self.code, lambda identity, build: _from_disk(identity, build)[0])


_compiled: Bounded[tuple[Jit, KernelCode], Compiled] = Bounded(4096)
_counting = fork_safe_lock()


def compile_all(jit: Jit, codes: Iterable[KernelCode]) -> dict[KernelCode, Compiled]:
    """Finds each kernel in memory or on disk, and compiles the others in parallel."""
    known = {code: _compiled.get((jit, code)) for code in codes}
    missing = [code for code, compiled in known.items() if compiled is None]
    COUNTS.memory_hits += len(known) - len(missing)
    if len(missing) > 1:
        with ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1), "fusion-compile") as pool:
            known.update(zip(missing, pool.map(functools.partial(_compile, jit), missing), strict=True))
    return {code: compiled or _compile(jit, code) for code, compiled in known.items()}


def adopt(jit: Jit, code: KernelCode, built: Binary | str | None) -> None:
    """Puts a kernel in memory without asking its compiler anything. `built` is its binary, or that one's identity."""
    if (jit, code) in _compiled:
        return
    if isinstance(built, str):
        built = Binary(built, contents) if (contents := read_binary(built)) is not None else None
    if built is not None:
        with _counting:
            COUNTS.disk_hits += 1
            _compiled.put((jit, code), Compiled(jit, code, *built, 0.0))


class Builds:
    """Compiles kernels in the background, so that planning can go on.

    It reports no failure, as the call that needs the kernel will meet the same one.
    """

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(os.cpu_count(), "fusion-compile")
        self._started: dict[tuple[Jit, KernelCode], Future[Compiled]] = {}

    def start(self, jit: Jit, codes: Iterable[KernelCode]) -> None:
        for key in ((jit, code) for code in codes):
            if key not in self._started and key not in _compiled:
                self._started[key] = self._pool.submit(delaying_forks()(_compile), *key)

    def wait(self) -> None:
        self._pool.shutdown()

    def __str__(self) -> str:
        started = list(self._started.values())
        return f"{sum(each.done() for each in started)} of {len(started)} kernels built"


def _compile(jit: Jit, code: KernelCode) -> Compiled:
    start = time.perf_counter()
    identity = f"kernel-{digest(jit.toolchain(), code.source)}"
    binary, was_there = _from_disk(identity, lambda: jit.compile(code))
    with _counting:
        COUNTS.disk_hits += was_there
        COUNTS.compiled += not was_there
        return _compiled.put((jit, code), Compiled(jit, code, identity, binary, (time.perf_counter() - start) * 1e3))


def _from_disk(identity: str, build: Callable[[], bytes]) -> tuple[bytes, bool]:
    """Gives the binary, building it if need be, and whether the disk cache had it."""
    if (binary := read_binary(identity)) is not None:
        return binary, True
    binary = build()
    write_binary(identity, binary)
    return binary, False
