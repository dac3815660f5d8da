"""What the scheduler knows of a GEMM's sizes and strides when it chooses a configuration."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import ONE
from fusion.scheduler.access import ceil_div
from fusion.scheduler.device import LINE_BYTES
from fusion.scheduler.gemm.config import GemmConfig
from fusion.scheduler.gemm.problem import GemmProblem
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.tma import TmaView


class Alignments(NamedTuple):
    """The bytes, up to a cache line, at a multiple of which each row of a tensor starts."""

    a: int = LINE_BYTES
    b: int = LINE_BYTES
    result: int = LINE_BYTES

    @staticmethod
    def of(problem: GemmProblem, sizes: Evaluator | None = None) -> Alignments:
        """Those of the problem's own A and B. Without `sizes`, a stride that is no constant counts as aligned."""

        def least(views: Sequence[TmaView]) -> int:
            strides = ((dim.stride, view) for view in views for dim in view.dims[1:] if dim.axis is view.outer)
            strides = ((x, view) for x, view in strides if view.outer.extent is not ONE)
            known = ((sizes(x) if sizes else x.value, view) for x, view in strides if sizes or x.is_constant)
            return math.gcd(LINE_BYTES, *(stride * view.buffer.dtype.itemsize for stride, view in known))

        results = [view for access, view in problem.tma_accesses if isinstance(access, Store)]
        return Alignments(least(problem.a), least(problem.b), least(results))

    @property
    def swapped(self) -> Alignments:
        return self._replace(a=self.b, b=self.a)

    @property
    def has_straddling_operand(self) -> bool:
        return min(self.a, self.b) < LINE_BYTES


class Sizes(NamedTuple):
    """The sizes of a GEMM. With groups, `batch` counts them, and the others are those of an average group."""

    batch: int
    m: int
    n: int
    k: int
    alignments: Alignments = Alignments()

    def for_kernel(self, swap_ab: bool) -> Sizes:
        return self._replace(m=self.n, n=self.m, alignments=self.alignments.swapped) if swap_ab else self

    def tiles(self, config: GemmConfig) -> int:
        """The number of cluster tiles, if these are a kernel's own sizes and it has no groups along M."""
        rows, columns = config.tile_m * config.cluster_m, config.tile_n * config.cluster_n
        return self.batch * ceil_div(self.m, rows) * ceil_div(self.n, columns)

    @property
    def elements(self) -> int:
        return self.batch * self.m * self.n
