"""The ops that are binary searches: `searchsorted`, `bucketize`, and `repeat_interleave` with a tensor of counts."""

from __future__ import annotations

from fusion.frontend.dynamo.ops.checks import is_position
from fusion.frontend.dynamo.ops.elementwise import common_type
from fusion.frontend.dynamo.ops.table import Result, Unsupported, Value, aten, filled, imports, widened
from fusion.ir import DataType, Tensor, primitives
from fusion.ir.functions import eq
from fusion.ir.scalar import ZERO
from fusion.ir.tensor import Search


def _search(out: Result, boundaries: Tensor, values: Tensor, *, right: bool) -> Tensor:
    return primitives.cast(Search((boundaries, values), out.shape, DataType.Int, right), out.dtype)


@imports(aten.searchsorted)
def searchsorted(
    out: Result,
    boundaries: Tensor,
    values: Value,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    if sorter is not None and ZERO not in sorter.shape:
        sorter = primitives.require(sorter, is_position(sorter, sorter.shape[-1]), "sorter index out of range")
        boundaries = primitives.gather(boundaries, sorter, sorter.rank - 1)
    dtype = common_type(boundaries, values)
    operands = primitives.cast(boundaries, dtype), filled(out.shape, values, dtype)
    return _search(out, *map(widened, operands), right=right or side == "right")


@imports(aten.bucketize)
def bucketize(
    out: Result, values: Value, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    return searchsorted(out, boundaries, values, right=right)


@imports(aten.repeat_interleave)
def repeated_positions(out: Result, counts: Tensor, *, output_size: object = None) -> Tensor:
    """Each position of `counts`, repeated that many times. Torch turns the other forms into this one, or into views.

    An element of the result belongs to the first position at which the running total exceeds its own.
    """
    (length,), (size,) = counts.shape, out.shape
    if length is ZERO:
        raise Unsupported("it has no counts")
    counts = primitives.cast(primitives.require(counts, counts >= 0, "repeats can not be negative"), DataType.Int)
    ends = primitives.scan("sum", counts, 0)
    fits = (primitives.iota(length) < length - 1) | eq(ends, size)
    ends = primitives.require(ends, fits, "output_size is not the sum of the repeats")
    return _search(out, ends, primitives.iota(size), right=True)
