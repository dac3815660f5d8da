"""Where a matmul's operands lie in memory: in a view of a stored tensor, or in pages or rows that a table picks."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from fusion.ir.arithmetic import apply, cast
from fusion.ir.dtypes import DataType
from fusion.ir.movement import Index, source_index, view_base
from fusion.ir.scalar import TRUE, Scalar, constant
from fusion.ir.tensor import Gather, Matmul, Tensor
from fusion.scheduler.inline import replaced
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.intrinsics import bounded, checked

Stored = Callable[[Tensor, Index], Scalar]
"""The load of an element of a value that is in memory."""


def operands_in_memory(x: Matmul) -> Iterator[Tensor]:
    """The tensors that must be stored before the kernel runs: the bases of its matrices, page tables and scales."""
    for base in (view_base(matrix) for term in x.terms for matrix in term):
        yield from map(view_base, base.tensors) if isinstance(base, Gather) else (base,)
    yield from map(view_base, x.scales)


def view_element(x: Tensor, index: Index, stored: Stored) -> Scalar:
    """The load of `x[index]`, where `x` is a view of a stored tensor."""
    return stored(*_in_base(x, index))


def matrix_element(x: Tensor, index: Index, stored: Stored) -> Scalar:
    """Like `view_element`, but it also sees through one gather, as a paged operand has."""
    x, index = _in_base(x, index)
    if not isinstance(x, Gather):
        return stored(x, index)
    entry, extent = view_element(x.tensors[1], index, stored), x.source.shape[x.dim]
    if x.or_zero:
        element = view_element(x.source, replaced(index, x.dim, bounded(entry, extent)), stored)
        return load(element.attr, element.args[0], apply("ge", entry, constant(0, entry.dtype)))
    position = checked(cast(entry, DataType.Int), extent, TRUE)
    return view_element(x.source, replaced(index, x.dim, position), stored)


def _in_base(x: Tensor, index: Index) -> tuple[Tensor, Index]:
    while x is not view_base(x):
        x, index = x.source, source_index(x, index)
    return x, index
