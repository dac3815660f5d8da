"""Complex values, which the IR does not have. A complex handle holds a real and an imaginary handle.

Only inputs and outputs are interleaved, as pairs along an extra last dim, like `torch.view_as_real`.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.complex_math import PART_TYPES
from fusion.ir import Tensor, primitives
from fusion.ir.graph import topological
from fusion.ir.layout import Layouts
from fusion.ir.reshaping import join_pairs, split_pairs
from fusion.runtime.outputs import required_order

_WHOLE_TYPES = {part: whole for whole, part in PART_TYPES.items()}


def joined(real: Val, imaginary: Val) -> Val:
    """The complex handle with these parts, which must have one shape and both be Float or both be Double."""
    if isinstance(real, TensorView):
        assert isinstance(imaginary, TensorView)
        whole: Val = TensorView(real._value, expanded=real._expanded & imaginary._expanded)
    else:
        whole = Val(real._value)
    whole._dtype, whole._parts = _WHOLE_TYPES[real._dtype], (real, imaginary)
    return whole


def unpacked(pairs: Tensor, expanded: Sequence[int]) -> Val:
    """The complex handle for a tensor of interleaved pairs. `expanded` lists its dims that have a stride of 0."""
    whole = joined(*(TensorView(part, expanded=expanded) for part in split_pairs(pairs)))
    whole._stored = pairs
    return whole


def packed(x: TensorView, order: Sequence[int] | None = None) -> TensorView:
    """`x` with its parts interleaved for storing. Without an `order`, it takes the memory order of its real part."""
    if order is None and x._stored is not x._value:
        return x
    assert x._parts is not None
    real = x._value
    order = order or required_order(real) or Layouts(topological([real])).order(real)
    pairs = join_pairs(*(part._value for part in x._parts if isinstance(part, TensorView)))
    stored = TensorView(real, x._dtype, stored=primitives.copy(pairs, (*order[: x.ndim], x.ndim)))
    stored._parts = x._parts
    return stored
