"""What sharding must know of the library's routines: attention and sorting.

A routine with several results is one value with no dims, a *bundle*. It counts as having those of its first operand,
and never moves: each result lies as it does.
"""

from __future__ import annotations

from collections.abc import Iterator

from fusion.ir.evaluate import Evaluator
from fusion.ir.routines import Routine
from fusion.ir.tensor import Shape, Tensor


def is_bundle(x: Tensor) -> bool:
    return isinstance(x, Routine) and x.op in ("sdpfa_fwd", "sdpfa_bwd")


def is_from_bundle(x: Tensor) -> bool:
    return isinstance(x, Routine) and x.op == "result"


def shape_of(x: Tensor) -> Shape:
    return x.source.shape if is_bundle(x) else x.shape


def independent_dims(x: Routine, sizes: Evaluator) -> Iterator[tuple[tuple[int | None, ...], int]]:
    """Each dim of the result whose slices are computed apart, after the dim of each operand that goes with it."""
    shape, shapes = sizes.all(shape_of(x)), [sizes.all(each.shape) for each in x.tensors]
    if x.op in ("argsort", "topk"):
        along = sizes(x.scalars[x.op == "topk"])
        yield from (((dim,), dim) for dim in range(x.rank) if dim != along)
    elif x.op.startswith("sdpfa"):
        for dim in reversed(range(len(shape) - 2)):
            # A bias may broadcast, and a dropout's seed has none of these dims.
            yield tuple(dim if len(each) > 2 and each[dim] == shape[dim] else None for each in shapes), dim
