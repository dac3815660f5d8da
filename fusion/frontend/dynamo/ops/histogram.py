"""`histc`, with which routers count the tokens of each expert."""

from __future__ import annotations

import math

from fusion.frontend.dynamo.ops.table import Result, Size, Unsupported, Value, aten, filled, imports, reshaped
from fusion.ir import DataType, Kind, Tensor, index, primitives
from fusion.ir.functions import clamp, eq, exact_div, is_between, reduce_sum, trunc_div, where
from fusion.ir.scalar import TRUE, ZERO

MAX_COMPARED_BINS = 512
"""Up to this many bins, a GPU compares each element with every bin, as atomics on so few addresses would serialise."""


@imports(aten.histc)
def histc(out: Result, x: Tensor, bins: Size = 100, min: Value = 0, max: Value = 0) -> Tensor:
    if not (isinstance(min, int | float) and isinstance(max, int | float) and 0 < max - min < math.inf):
        raise Unsupported("its range is not a constant")
    if x.dtype.compute_type is not x.dtype:
        raise Unsupported("eager counts in the 16-bit type, which saturates")
    (count,), is_float = out.shape, x.dtype.kind is Kind.FLOAT
    if not is_float and not (isinstance(min, int) and isinstance(max, int)):
        raise Unsupported("it has integer elements and a range of floats")
    if ZERO in x.shape:
        return filled(out.shape, 0, out.dtype)
    values = primitives.cast(reshaped(x, [x.numel]), x.dtype if is_float else DataType.Int)
    low, high, scale = (filled(values.shape, each, values.dtype) for each in (min, max, count))
    place = (exact_div if is_float else trunc_div)((values - low) * scale, high - low)
    # The last bin includes `max`. What lies outside the range goes to a spare bin after it.
    place = where(is_between(values, low, high), clamp(primitives.cast(place, DataType.Int), high=count - 1), count)
    compares = not out.follows_cpu_eager and index.less(count, MAX_COMPARED_BINS + 1) is TRUE
    return primitives.cast((_count_by_comparing if compares else _count_by_scattering)(place, out), out.dtype)


def _count_by_comparing(place: Tensor, out: Result) -> Tensor:
    shape = (*out.shape, *place.shape)
    hits = eq(primitives.broadcast(primitives.iota(shape[0]), shape, [0]), primitives.broadcast(place, shape, [1]))
    return reduce_sum(primitives.cast(hits, DataType.Int), [1])


def _count_by_scattering(place: Tensor, out: Result) -> Tensor:
    totals, ones = filled([out.shape[0] + 1], 0, DataType.Int), filled(place.shape, 1, DataType.Int)
    return primitives.narrow(primitives.scatter(totals, place, ones, 0, "sum"), [ZERO], out.shape)
