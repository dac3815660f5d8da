"""A schedule is data: a list of stages, each a loop nest and what is computed in it, as in Halide."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusion.ir.scalar import ZERO, Scalar
from fusion.scheduler.schedule.computes import Compute
from fusion.scheduler.schedule.nest import Axis, Nest


@dataclass(frozen=True)
class Stage:
    """A loop nest, and the computes that run at each of its iterations."""

    nest: Nest
    computes: tuple[Compute, ...]
    reduced: frozenset[Axis] = frozenset()
    """The loop axes that its `Accumulate`s reduce."""
    position: int = 0
    """The compute-at position: the number of outer loops that it shares with the stages that read it."""
    leader_only: bool = False
    """True if only the first thread along each reduced thread axis needs the results, so no all-reduce is needed."""
    max_buffer_bytes: int = 96 << 10
    """The size limit of each buffer that it computes into."""
    keep_packed: bool = False
    """True if each reader widens its 8- and 16-bit values again, which costs instructions but saves registers."""
    scanned: frozenset[Axis] = frozenset()
    """The loop axes that its `PrefixScan`s run along, from the slowest to the fastest. One may be bound to threads."""
    allocation: tuple[Axis, ...] = ()
    """The axes in whose order its buffer lies, outermost first, if that is not the order of its loops."""


@dataclass(frozen=True)
class Schedule:
    """The stages and launch hints of one kernel."""

    stages: Sequence[Stage]
    """Producers come before their readers."""
    summary: str
    """A description for `explain` and for the comment at the top of the kernel."""
    min_blocks: int = 1
    """The number of thread blocks that must fit one SM. It goes into `__launch_bounds__`, and so caps the registers."""
    ragged: bool = False
    """True if rows begin and end in the middle of vectors, so that predicated code runs often."""
    grain: int = 1
    """On a CPU, the grain size: the fewest blocks that are worth a thread."""
    operands: tuple[Scalar, ...] = ()
    """The loads of what tensor cores multiply, which are in no stage. Only descriptions use them."""
    title: str = ""
    """The end of the kernel's name. By default, that lists its ops."""
    launches_dependents_first: bool = False
    """True if the next kernel may start before this one has waited. The kernel before it must then be one of ours."""
    prefetches_first: bool = False
    """True if its first stage prefetches before `griddepcontrol.wait`. L2 is coherent, so no load gets stale data."""
    is_manual: bool = False
    """True if a user wrote it, so that nothing has bounded the length of its unrolled loops."""

    @property
    def multiply_adds(self) -> tuple[Scalar, ...]:
        """The factors of the number of multiply-adds on tensor cores. Their product may overflow an index."""
        return (ZERO,)
