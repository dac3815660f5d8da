"""The ATen calls that would take the place of a GEMM kernel's matmuls, as a contender in its race."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import TRUE, Scalar, as_index
from fusion.runtime.autotuning.scratch import Scratch
from fusion.scheduler import gemm
from fusion.scheduler.contraction import Term
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.target import Work

DTYPES = (DataType.BFloat16, DataType.Half, DataType.Float)


class _Matrices(NamedTuple):
    """A batch of matrices, as a strided view of a buffer."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int

    def within(self, scratch: Scratch) -> torch.Tensor:
        """One matrix if the batch has no more, as only `addmm` has cuBLAS add a bias."""
        flat = scratch[self.buffer]
        return flat.as_strided(self.shape, self.strides, int(flat.storage_offset()) + self.start).squeeze(0)


def library_contender(work: Work, sizes: Evaluator) -> Callable[[Scratch], None] | None:
    """The bare matmuls, with the bias if cuBLAS can do all the work. It is None unless the operands are plain views."""
    if not isinstance(work, Formulas) or (contraction := work.contraction) is None:
        return None
    if work.streams or contraction.a_scales or contraction.b_scales or contraction.a[0].dtype not in DTYPES:
        return None
    batch, rows, columns = contraction.batch, work.rows, work.columns
    products: list[tuple[_Matrices, _Matrices, int]] = []
    for term in (Term(contraction.k, contraction.a, contraction.b), *contraction.other_terms):
        for number in range(len(contraction.results)):
            a = _as_matrices(term.a[number % len(term.a)], (batch, rows, term.k), sizes)
            b = _as_matrices(term.b[number % len(term.b)], (batch, term.k, columns), sizes)
            if a is None or b is None:
                return None
            products.append((a, b, number))
    shape, dtype = sizes.all([batch.extent, rows.extent, columns.extent]), contraction.a[0].dtype
    results = [Buffer(f"cublas_{x.name}", dtype, GLOBAL, as_index(math.prod(shape))) for x in contraction.results]
    has_bias = shape[0] == 1 and bool(work.loads) and gemm.library_can_run(work)
    bias = Buffer("cublas_bias", dtype, GLOBAL, columns.extent)

    def run(scratch: Scratch) -> None:
        for position, (a, b, number) in enumerate(products):
            operands, out = (a.within(scratch), b.within(scratch)), scratch[results[number]].view(shape).squeeze(0)
            if position >= len(results):
                (out.addmm_ if out.dim() == 2 else out.baddbmm_)(*operands)
            elif has_bias:
                torch.addmm(scratch[bias], *operands, out=out)
            else:
                (torch.mm if out.dim() == 2 else torch.bmm)(*operands, out=out)

    return run


def _as_matrices(element: Scalar, axes: Sequence[Axis], sizes: Evaluator) -> _Matrices | None:
    """Reads the strides off the load of an element. The last element then shows whether they hold throughout."""
    if element.op != "load" or element.args[1] is not TRUE:
        return None

    def offset(point: Sequence[int]) -> int:
        indices = {axis.index: at for axis, at in zip(axes, point, strict=True) if axis.index.variables}
        return int(Evaluator(sizes.symbols() | indices)(element.args[0]))

    shape, start = sizes.all(axis.extent for axis in axes), offset((0, 0, 0))
    strides = tuple(offset([int(each is axis) for each in axes]) - start for axis in axes)
    last = [extent - 1 for extent in shape]
    is_strided = min(strides) >= 0 and offset(last) == start + sum(map(math.prod, zip(last, strides)))
    return _Matrices(element.attr, shape, strides, start) if is_strided else None
