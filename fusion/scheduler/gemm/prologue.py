"""Writes the A of a matmul that streams as a formula, with the reductions along K that it needs, such as a norm's."""

from __future__ import annotations

import math
from collections.abc import Callable, Container

from fusion.ir.dtypes import DataType
from fusion.ir.index import product, unflatten
from fusion.ir.movement import Index
from fusion.ir.scalar import Scalar
from fusion.ir.tensor import Reduce, Tensor
from fusion.scheduler.formulas import Unfit
from fusion.scheduler.gemm.operands import Guarded
from fusion.scheduler.inline import Inliner
from fusion.scheduler.schedule.buffers import Buffer, read
from fusion.scheduler.schedule.computes import Accumulate, Combiner
from fusion.scheduler.schedule.nest import Axis


class PrologueWriter:
    """Inlines elements of A down to the values `in_memory`. `scalar` names a run-time number for the kernel."""

    def __init__(
        self, k: Axis, in_memory: Container[Tensor], stored: Guarded, scalar: Callable[[Scalar], Scalar]
    ) -> None:
        self._k, self._in_memory, self._stored = k, in_memory, stored
        self._inliner = Inliner(self._leaf, scalar, math.inf)
        self._statistics: dict[tuple[Reduce, Index], Accumulate] = {}

    @property
    def statistics(self) -> tuple[Accumulate, ...]:
        """The reductions that the elements so far read, each after those that it reads itself."""
        return tuple(self._statistics.values())

    def element(self, a: Tensor, index: Index) -> Scalar:
        """Raises `Unfit` if it needs a reduction that does not run along K."""
        return self._inliner.element(a, index)

    def _leaf(self, x: Tensor, index: Index, guard: Scalar) -> Scalar | None:
        if x in self._in_memory:
            return self._stored(x, index, guard)
        if not isinstance(x, Reduce):
            return None
        if (x, index) not in self._statistics:
            term = self._inliner.element(x.source, self._term_index(x, index))
            total = Buffer(f"row_{x.op}{len(self._statistics)}", x.dtype)
            self._statistics[x, index] = Accumulate((total,), (term,), Combiner((x.op,)))
        return read(self._statistics[x, index].buffers[0])

    def _term_index(self, x: Reduce, index: Index) -> Index:
        """The element of its source that the position along K contributes to `x[index]`."""
        k, extents = self._k, [x.source.shape[dim] for dim in x.dims]
        is_per_row = all(k.index not in position.variables for position in index)
        if x.dtype is not DataType.Float or product(extents) is not k.extent or not is_per_row:
            raise Unfit("a prologue reduces only floats, along the whole of K")
        kept, reduced = iter(index), iter(unflatten(k.index, extents))
        return tuple(next(reduced if dim in x.dims else kept) for dim in range(x.source.rank))
