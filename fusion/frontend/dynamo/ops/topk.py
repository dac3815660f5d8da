"""`topk` with a small k, as routers use it: k maxima in turn, each of the elements that rank below the one before.

Those are ordinary row reductions, so they share a kernel with a softmax before or after them. Of equal elements, the
one with the lowest index ranks first. As in eager, NaN is larger than any number.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusion.frontend.dynamo.ops.sort_keys import from_sort_key, sort_key
from fusion.frontend.dynamo.ops.table import Result, Unsupported, aten, axis, filled, imports, positions_along, reshaped
from fusion.ir import DataType, Tensor, primitives
from fusion.ir.functions import eq, reduce_max, reduce_min, where
from fusion.ir.ops import lowest
from fusion.ir.scalar import ZERO

MAX_K = 8
MAX_LENGTH = 8192
"""The longest row to select from. Registers hold it, so that it is read once and not k times."""


@imports(aten.topk)
def topk(
    outs: Sequence[Result], x: Tensor, _: object, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Tensor]:
    if ZERO in outs[0].shape:
        return [filled(out.shape, 0, out.dtype) for out in outs]
    x, dim = x if x.rank else reshaped(x, [1]), axis(dim, x.rank)
    k, length = (outs[0].shape or x.shape)[dim], x.shape[dim]
    if not (k.is_constant and length.is_constant and k.value <= MAX_K and length.value <= MAX_LENGTH):
        raise Unsupported(
            f"kernels select up to {MAX_K} of up to {MAX_LENGTH} elements, and both counts must be static"
        )
    select = _select_in_two_steps if x.dtype.itemsize == 8 else _select_packed
    ranked = select(sort_key(x) if largest else ~sort_key(x), dim, k.value)
    keys, positions = (primitives.cat(parts, dim) for parts in zip(*ranked, strict=True))
    values = from_sort_key(keys if largest else ~keys, x.dtype)
    return [reshaped(values, outs[0].shape), reshaped(primitives.cast(positions, DataType.Int), outs[1].shape)]


def _select_packed(keys: Tensor, dim: int, k: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the k largest keys and their positions. A key is packed with its position, so one maximum finds both."""
    last = keys.shape[dim].value - 1
    shift = last.bit_length()
    dtype = DataType.Int32 if 8 * keys.dtype.itemsize + shift < 32 else DataType.Int
    packed = primitives.cast(keys, dtype) << shift | last - primitives.cast(positions_along(keys.shape, dim), dtype)
    candidates = packed
    for _ in range(k):
        best = reduce_max(candidates, dim, keepdim=True)
        yield primitives.cast(best >> shift, keys.dtype), last - (best & (1 << shift) - 1)
        candidates = where(packed < best, packed, lowest(dtype).real)


def _select_in_two_steps(keys: Tensor, dim: int, k: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Like `_select_packed`, for keys that leave no room for a position."""
    positions = positions_along(keys.shape, dim)
    remains = filled(keys.shape, True, DataType.Bool)
    for _ in range(k):
        best = reduce_max(where(remains, keys, lowest(keys.dtype).real), dim, keepdim=True)
        first = reduce_min(where(remains & eq(keys, best), positions, keys.shape[dim]), dim, keepdim=True)
        yield best, first
        remains = (keys < best) | (eq(keys, best) & (positions > first))
