"""`matmul` and `linear`. Their results keep the operands' type, even if that is a narrow float."""

from __future__ import annotations

from fusion.frontend.builder.arguments import as_tensor
from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.ops.broadcasting import common_shape, require_equal, require_stretchable
from fusion.frontend.builder.ops.shapes import expand, permute, reshape
from fusion.frontend.builder.recording import recorded
from fusion.ir import DataType, Tensor, index
from fusion.ir.tensor import ExternMatmul


def _operands(**handles: TensorView) -> tuple[Tensor, ...]:
    values = {name: as_tensor(handle, name)._value for name, handle in handles.items()}
    for name, value in values.items():
        if not value.rank:
            raise RuntimeError(f"{name} must have a dim, but is 0-d")
        if handles[name]._dtype is DataType.Float4_e2m1fn:
            raise RuntimeError(f"{name} is Float4_e2m1fn, which only the scaled matmuls take")
        if value.dtype is not values["arg1"].dtype:
            raise RuntimeError(f"arg1 is {values['arg1'].dtype.name}, but {name} is {value.dtype.name}")
    return tuple(values.values())


@recorded
def matmul(arg1: TensorView, arg2: TensorView) -> TensorView:
    """`torch.matmul`, with its rules for vectors and batches."""
    a, b = _operands(arg1=arg1, arg2=arg2)
    contracted, columns = (b.shape[-2], b.shape[-1:]) if b.rank > 1 else (b.shape[0], ())
    require_equal(a.shape[-1], contracted, "the contracted dim")
    shape = (*common_shape([a.shape[:-2], b.shape[:-2]]), *a.shape[-2:-1], *columns)
    return TensorView(ExternMatmul((a, b), shape, a.dtype, "matmul"), arg1._dtype)


@recorded
def linear(arg1: TensorView, arg2: TensorView, bias: TensorView | None = None) -> TensorView:
    """`F.linear`: the weight `arg2` is `[N, K]`, and the bias `[N]`.

    Any leading dims of the weight lead the result too.
    """
    operands = _operands(arg1=arg1, arg2=arg2, **({} if bias is None else {"bias": bias}))
    x, weight = operands[:2]
    if weight.rank < 2:
        raise RuntimeError(f"the weight must have rank 2 or more, but has rank {weight.rank}")
    if weight.rank > 2:
        return _stacked_linear(arg1, arg2, bias)
    require_equal(x.shape[-1], weight.shape[1], "the contracted dim")
    if bias is not None:
        if bias.ndim != 1:
            raise RuntimeError(f"the bias must have rank 1, but has rank {bias.ndim}")
        require_stretchable(bias._value.shape[0], weight.shape[0], "dim 0 of the weight and of the bias")
    return TensorView(ExternMatmul(operands, (*x.shape[:-1], weight.shape[0]), x.dtype, "linear"), arg1._dtype)


def _stacked_linear(x: TensorView, weight: TensorView, bias: TensorView | None) -> TensorView:
    """`linear` with a stack of weights, as one matmul with all their rows."""
    *stack, k = weight.shape()
    count = Val(index.product(weight._value.shape[:-1]))
    flat = linear(x, reshape(weight, [count, k]), bias and reshape(expand(bias, stack), [count]))
    rows, last = x.ndim - 1, x.ndim + len(stack) - 2
    return permute(reshape(flat, [*x.shape()[:-1], *stack]), [*range(rows, last), *range(rows), last])
