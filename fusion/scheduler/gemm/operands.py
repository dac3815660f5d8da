"""Where a matmul's operands lie in memory: in a view of a tensor, in pages or rows that a table picks, or in codes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from fusion.ir.arithmetic import apply, cast
from fusion.ir.dtypes import DataType
from fusion.ir.graph import topological
from fusion.ir.index import less
from fusion.ir.movement import VIEWS, Index, elementwise_ancestors, source_index, view_base
from fusion.ir.passes.checks import is_check
from fusion.ir.scalar import TRUE, Scalar, constant
from fusion.ir.tensor import Cat, Copy, Full, Gather, Input, Iota, Matmul, Pointwise, Tensor
from fusion.scheduler.gemm.dequantization import CODES_PER_ELEMENT, HALVES
from fusion.scheduler.inline import Inliner, replaced
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.intrinsics import bounded, checked

Stored = Callable[[Tensor, Index], Scalar]
"""The load of an element of a value that is in memory."""
Guarded = Callable[[Tensor, Index, Scalar], Scalar]
"""Like `Stored`, under a predicate."""

MOST_UNPACKING_VALUES = 128
"""The most values behind a weight that is dequantised in registers. The mainloop unrolls their formula many times."""
_ELEMENTWISE = (Input, Pointwise, Copy, Cat, Iota, Full, *VIEWS)


def operands_in_memory(x: Matmul) -> Iterator[Tensor]:
    """The tensors that must be stored before the kernel runs: the bases of its matrices, page tables and scales."""
    if x.dequantizes:
        yield view_base(x.source)
        yield from (each for each in topological([x.matrices[1]]) if isinstance(each, Input))
        return
    for base in (view_base(matrix) for term in x.terms for matrix in term):
        yield from map(view_base, base.tensors) if isinstance(base, Gather) else (base,)
    yield from map(view_base, x.scales)


def is_dequantized(x: Tensor) -> bool:
    """True if elementwise ops and movements make the 16-bit matrix `x` from inputs, one of which may hold codes."""
    behind = list(itertools.islice(elementwise_ancestors(x), MOST_UNPACKING_VALUES + 1))
    if x.dtype not in HALVES or len(behind) > MOST_UNPACKING_VALUES:
        return False
    must_run_alone = any(is_check(each) or (isinstance(each, Copy) and each.boundary) for each in behind)
    has_codes = any(isinstance(each, Input) and _may_hold_codes(each, x) for each in behind)
    return has_codes and not must_run_alone and all(isinstance(each, _ELEMENTWISE) for each in behind)


def _may_hold_codes(x: Input, weight: Tensor) -> bool:
    """False for a tensor that is too small, such as the positions that rotate attention's keys."""
    packings = CODES_PER_ELEMENT.get(x.dtype, ())
    return bool(packings) and less(x.numel * max(packings), weight.numel) is not TRUE


def dequantized_in_registers(nodes: Iterable[Tensor]) -> set[Tensor]:
    """The values that the mainloops of the matmuls among `nodes` compute from their weights' codes."""
    weights = [x.matrices[1] for x in nodes if isinstance(x, Matmul) and x.dequantizes]
    return {x for x in topological(weights) if not isinstance(x, Input)}


def dequantized_element(x: Tensor, index: Index, stored: Guarded, scalar: Callable[[Scalar], Scalar]) -> Scalar:
    """The formula of `x[index]` in terms of loads of inputs. `scalar` names a run-time number for the kernel."""

    def leaf(each: Tensor, at: Index, guard: Scalar) -> Scalar | None:
        return stored(each, at, guard) if isinstance(each, Input) else None

    return Inliner(leaf, scalar, math.inf).element(x, index)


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
