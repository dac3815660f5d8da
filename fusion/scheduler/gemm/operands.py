"""Where a matmul's operands lie in memory: in a view of a tensor, in pages or rows that a table picks, or in codes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator

from fusion.ir.arithmetic import apply, cast
from fusion.ir.dtypes import DataType
from fusion.ir.graph import topological
from fusion.ir.index import less
from fusion.ir.movement import VIEWS, Index, elementwise_ancestors, source_index, view_base
from fusion.ir.passes.checks import is_check
from fusion.ir.scalar import TRUE, ZERO, Scalar, constant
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
    """The tensors that must be stored before the kernel runs: the bases of its matrices, page tables and scales.

    If it streams, these are only those of B. What A needs depends on its prologue.
    """
    if x.streams or x.dequantizes:
        yield from () if x.streams else (view_base(x.source),)
        yield from weight_in_memory(x.matrices[1], dequantizes=x.dequantizes)
        return
    for base in (view_base(matrix) for term in x.terms for matrix in term):
        yield from map(view_base, base.tensors) if isinstance(base, Gather) else (base,)
    yield from map(view_base, x.scales)


def weight_in_memory(x: Tensor, *, dequantizes: bool) -> list[Tensor]:
    """What the formula of a weight loads: its elements or its codes and scales, and the indices that pick experts."""
    if dequantizes:
        behind = [each for each in behind_weight(x) if isinstance(each, Input | Gather)]
    else:
        behind = [base := view_base(x)]
        if isinstance(base, Gather):
            return [view_base(base.source), origin(base.tensors[1])]
    return [origin(each.tensors[1]) if isinstance(each, Gather) else each for each in behind]


def behind_weight(x: Tensor) -> list[Tensor]:
    """`x`, and the values that elementwise ops, movements and gathers make it from, without the gathers' indices.

    The list ends once it is longer than `MOST_UNPACKING_VALUES`.
    """
    found = [x]
    for each in found:
        if len(found) > MOST_UNPACKING_VALUES:
            break
        if isinstance(each, (Pointwise, Cat, Copy, Gather, *VIEWS)):
            operands = each.tensors[:1] if isinstance(each, Gather) else dict.fromkeys(each.tensors)
            found += (operand for operand in operands if operand not in found)
    return found


def origin(x: Tensor, in_memory: Container[Tensor] = ()) -> Tensor:
    """The furthest value of which alone `x` is an elementwise function. A rounded value is preferred to a wider one."""
    steps = {*itertools.islice(elementwise_ancestors(x), MOST_UNPACKING_VALUES)}
    ends = {y for each in steps for y in (each, *each.tensors) if y in in_memory or y not in steps or not _maps(y)}
    origins: dict[Tensor, Tensor] = {}
    for each in topological([x], ends):
        sources = {each} if each in ends else {origins[y] for y in each.tensors if not isinstance(y, Full)}
        source = sources.pop() if len(sources) == 1 else each
        is_there = source in in_memory or isinstance(source, Input)
        origins[each] = each if each.dtype.is_narrow and not (source.dtype.is_narrow or is_there) else source
    return origins[x]


def _maps(x: Tensor) -> bool:
    return not x.boundary if isinstance(x, Copy) else isinstance(x, (Pointwise, *VIEWS)) and not is_check(x)


def is_dequantized(x: Tensor, *, may_gather: bool = False) -> bool:
    """True if elementwise ops and movements make the 16-bit matrix `x` from inputs, one of which may hold codes."""
    behind = behind_weight(x)
    if x.dtype not in HALVES or len(behind) > MOST_UNPACKING_VALUES:
        return False
    others = [each for each in behind if not (may_gather and isinstance(each, Gather))]
    must_run_alone = any(is_check(each) or (isinstance(each, Copy) and each.boundary) for each in others)
    least = x.numel if len(others) == len(behind) else ZERO  # A gather may pick more than there is.
    has_codes = any(isinstance(each, Input) and _may_hold_codes(each, least) for each in behind)
    return has_codes and not must_run_alone and all(isinstance(each, _ELEMENTWISE) for each in others)


def _may_hold_codes(x: Input, count: Scalar) -> bool:
    """False for a tensor that is too small, such as the positions that rotate attention's keys."""
    packings = CODES_PER_ELEMENT.get(x.dtype, ())
    return bool(packings) and less(x.numel * max(packings), count) is not TRUE


def computed_in_mainloops(nodes: Iterable[Tensor]) -> set[Tensor]:
    """The values that the matmuls among `nodes` compute as they read a weight: from its codes, or to find an expert."""
    found: set[Tensor] = set()
    for x in (each for each in nodes if isinstance(each, Matmul) and (each.dequantizes or each.streams)):
        in_memory = weight_in_memory(x.matrices[1], dequantizes=x.dequantizes)
        found.update(each for each in topological([x.matrices[1]], in_memory) if each not in in_memory)
    return found


def weight_element(
    x: Tensor, index: Index, in_memory: Container[Tensor], stored: Guarded, scalar: Callable[[Scalar], Scalar]
) -> Scalar:
    """The formula of `x[index]` in terms of loads. `scalar` names a run-time number for the kernel."""

    def leaf(each: Tensor, at: Index, guard: Scalar) -> Scalar | None:
        return stored(each, at, guard) if each in in_memory else None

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
