"""One-hot masks, as in the gradient of a classification loss. They need no memory, and their sums no loop."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusion.frontend.dynamo.ops.table import filled, positions_along, reshaped, with_ones
from fusion.ir import DataType, Tensor, index, primitives
from fusion.ir.functions import broadcast_to
from fusion.ir.scalar import ONE, TRUE
from fusion.ir.tensor import Broadcast, Full, Pointwise, Shape

MAX_VALUES = 32
"""The most nodes that may lie between a sum and its mask."""


@dataclass(frozen=True, eq=False, repr=False)
class OneHot(Pointwise):
    """A comparison that holds at exactly one index of `dim`."""

    dim: int = 0


def one_hot(positions: Tensor, shape: Shape, dim: int) -> Tensor:
    """The mask that is true at `positions` along `dim`, in which they have the extent 1.

    Each position is looked up in an iota, which checks that it is in range.
    """
    checked = primitives.gather(positions_along(shape, dim), positions, dim)
    return OneHot((positions_along(shape, dim), broadcast_to(checked, shape)), shape, DataType.Bool, "eq", dim=dim)


def sum_of_one_hot(x: Tensor, dims: list[int]) -> Tensor | None:
    """Sums `x` without a loop, if it varies along the reduced dim only through a one-hot mask. Otherwise returns None.

    The sum is the value where the mask is true, plus `n - 1` times the value where it is false.
    """
    dim = dims[0]
    if len(dims) > 1 or x.dtype is DataType.Bool or index.less(1, x.shape[dim]) is not TRUE:
        return None
    thin, masks = with_ones(x.shape, dims), set()
    budget = iter(range(2 * MAX_VALUES))

    def at(value: Tensor, hot: bool) -> Tensor:
        next(budget)
        match value:
            case OneHot() if value.dim == dim:
                masks.add(value)
                return filled(thin, hot, DataType.Bool)
            case Pointwise():
                operands = [at(each, hot) if isinstance(each, Tensor) else each for each in value.operands]
                return replace(value, operands=tuple(operands), shape=thin)
            case Full():
                return replace(value, shape=thin)
            case Broadcast() if dim not in value.dims or value.source.shape[value.dims.index(dim)] is ONE:
                return replace(value, shape=thin)
        raise StopIteration

    try:
        total = at(x, hot=True) + at(x, hot=False) * (x.shape[dim] - 1)
    except StopIteration:
        return None
    return reshaped(total, x.shape[:dim] + x.shape[dim + 1 :]) if len(masks) == 1 else None
