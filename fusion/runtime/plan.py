"""A plan: a program at one set of sizes, as a list of steps on numbered slots. The inputs are the first slots."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from fusion.backends.code import KernelCode, TensorMapLayout
from fusion.backends.interface import Grid
from fusion.ir.arithmetic import Rewriter
from fusion.ir.scalar import Scalar
from fusion.runtime.invariants import SizeRange
from fusion.runtime.kernels import Lowered

Symbolic: TypeAlias = tuple[Any, ...]
"""The numbers of a step as nested tuples of scalars, in terms of the graph's symbols."""


@dataclass(frozen=True)
class Allocate:
    """Puts a new, uninitialised tensor in a slot."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    symbolic: Symbolic
    """The shape and the strides."""


@dataclass(frozen=True)
class View:
    """Puts a view of the tensor in slot `base` in another slot."""

    slot: int
    base: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    symbolic: Symbolic
    """The shape, the strides and the offset."""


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
    symbolic: Symbolic = ()
    """The launch's `Geometry`, if the plan is for a range of sizes."""
    flops: int = 0
    siblings: tuple[Lowered, ...] = ()
    """The GEMMs that run beside `kernel`, each in blocks of its own."""

    @property
    def summary(self) -> str:
        """The schedule of its kernel, or those of all the siblings."""
        return " | ".join(each.schedule.summary for each in (self.kernel, *self.siblings))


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
    orders: tuple[tuple[int, ...], ...]
    """The order of each result's dims in memory, outermost first."""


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
    size_range: SizeRange | None = None
    """The sizes at which the `symbolic` form of the steps holds, if the plan was made for a range."""
    tuning: tuple[str, ...] = ()
    """What measured tuning found for each segment, if it was asked for."""
    is_provisional: bool = False
    """True if one of its races could not be run in full just then. No other process should get it."""

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def main_launch(self) -> Launch | None:
        """The launch that a manual schedule shapes. It is the first, unless a GEMM's counters are zeroed before it."""
        gemms = [each for each in self.launches if each.kernel.scheduler == "matmul"]
        return next(iter(gemms or self.launches), None)

    def freeing(self, inputs: Collection[int]) -> Iterator[Step]:
        """The steps, in which each of these inputs is freed after its last use too."""
        return with_frees(self.steps, lambda slot: slot in inputs and slot not in self.results)


def rewritten(scalars: Symbolic, rewrite: Rewriter) -> Symbolic:
    """Rewrites each scalar in nested tuples. Python's numbers stay as they are."""
    return tuple(
        rewrite(x) if isinstance(x, Scalar) else rewritten(x, rewrite) if isinstance(x, tuple) else x for x in scalars
    )


def with_frees(steps: Sequence[Step], dies: Callable[[int], bool]) -> Iterator[Step]:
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
