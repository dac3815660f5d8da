"""Running totals and extremes."""

from __future__ import annotations

from collections.abc import Callable

from fusion.frontend.builder.arguments import as_handle, as_scalar, as_tensor
from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.literals import as_dim
from fusion.frontend.builder.ops.promotion import as_element, convert
from fusion.frontend.builder.recording import recorded
from fusion.ir import primitives
from fusion.ir.ops import REDUCTIONS


def _scan(name: str) -> Callable[..., TensorView]:
    def function(arg: TensorView, dim: int, init: Val | None = None) -> TensorView:
        """Inclusive, and of the operand's type. `init` is a scalar handle that comes before the first element."""
        if not as_tensor(arg).ndim:
            raise RuntimeError(f"the tensor must have a dim, but is {arg}")
        wide = convert(arg, arg._dtype.compute_type)
        value = primitives.scan(name, wide._value, as_dim(dim, arg.ndim))
        if init is not None:
            first = as_element(as_scalar(as_handle(init, "init"), "init"), wide._dtype)
            value = primitives.pointwise(REDUCTIONS[name].combine, first, value)
        return convert(TensorView(value, wide._dtype), arg._dtype)

    function.__name__ = function.__qualname__ = f"cum{name}"
    return recorded(function)


cumsum, cumprod, cummax, cummin = map(_scan, ("sum", "prod", "max", "min"))
