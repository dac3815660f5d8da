"""What sharding must know of the extern calls for attention and sorting: which of their dims are independent."""

from __future__ import annotations

from collections.abc import Iterator

from fusion.ir.evaluate import Evaluator
from fusion.ir.tensor import ExternCall


def independent_dims(x: ExternCall, sizes: Evaluator) -> Iterator[tuple[tuple[int | None, ...], int]]:
    """Yields `(operand_dims, dim)` for each dim of the result whose slices are computed independently.

    `operand_dims` has the matching dim of each operand, or None for an operand that lacks it.
    """
    shape, shapes = sizes.all(x.shape), [sizes.all(each.shape) for each in x.tensors]
    if x.op in ("argsort", "topk"):
        along = sizes(x.scalars[x.op == "topk"])
        yield from (((dim,), dim) for dim in range(x.rank) if dim != along)
    elif x.op.startswith("sdpfa"):
        for dim in reversed(range(len(shape) - 2)):
            # A bias may broadcast, and a dropout's seed has none of these dims.
            yield tuple(dim if len(each) > 2 and each[dim] == shape[dim] else None for each in shapes), dim
