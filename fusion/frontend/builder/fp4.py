"""FP4 tensors, which the IR does not have. A handle's value is an E4M3 tensor of the same numbers.

Only inputs and outputs are packed, two elements to a byte. The pairs lie along the dim that is innermost in memory,
which is therefore half as long in torch as in the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusion.frontend.builder.handles import TensorView
from fusion.frontend.builder.recording import require
from fusion.ir import DataType, Tensor
from fusion.ir.arithmetic import apply
from fusion.ir.formats import bitwise
from fusion.ir.graph import topological
from fusion.ir.layout import Layouts
from fusion.ir.primitives import copy, permute
from fusion.ir.scalar import ZERO

FP4 = DataType.Float4_e2m1fn


def unpacked(pairs: Tensor, order: Sequence[int], expanded: Sequence[int] = ()) -> TensorView:
    """The FP4 handle for a tensor of packed bytes, whose dims lie in memory in `order`, outermost first."""
    values = _in_order(lambda x: bitwise.unpack_e2m1(x, -1, DataType.Float8_e4m3fn), pairs, order)
    return TensorView(values, FP4, expanded, stored=pairs)


def packed(x: TensorView, order: Sequence[int] | None = None) -> TensorView:
    """`x` packed into bytes for storing. Without an `order`, it takes the memory order of the inputs it comes from."""
    if order is None and x._stored is not x._value:
        return x
    if not x.ndim:
        raise RuntimeError("a 0-d tensor cannot be stored as FP4, which has two elements to a byte")
    order = order or Layouts(topological([x._value])).order(x._value)
    length = x._value.shape[order[-1]]
    require(apply("eq", length % 2, ZERO), f"dim {order[-1]} has the odd size {{0}}, but it holds FP4 pairs", length)
    pairs = _in_order(lambda values: bitwise.pack_e2m1(values, -1), x._value, order)
    return TensorView(x._value, FP4, stored=copy(pairs, order))


def _in_order(function: Callable[[Tensor], Tensor], x: Tensor, order: Sequence[int]) -> Tensor:
    """Applies a function that expects a row-major tensor to `x`, whose dims lie in memory in `order`."""
    return permute(function(permute(x, order)), [order.index(dim) for dim in range(x.rank)])
