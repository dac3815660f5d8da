"""The builder's form of each row of the op table: promotion and broadcasting around one primitive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from fusion.frontend.builder.arguments import ValLike, as_scalar, as_val
from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.ops.broadcasting import common_shape, expanded_dims, stretch
from fusion.frontend.builder.ops.promotion import as_element, common_type, convert, float_type
from fusion.frontend.builder.recording import recorded
from fusion.ir import DataType, Kind, arithmetic, primitives
from fusion.ir.ops import OPS, Op, Promotion
from fusion.ir.scalar import constant


def copy(x: Val) -> Val:
    """The result of an op that changes nothing. It is a copy, because it must not share memory with the operand."""
    return TensorView(primitives.copy(x._value), x._dtype, x._expanded) if isinstance(x, TensorView) else x


def answer(x: Val, truth: bool) -> Val:
    """The constant result of a test that the type of `x` already decides, in the shape of `x`."""
    value = constant(truth, DataType.Bool)
    if isinstance(x, TensorView):
        return TensorView(primitives.full(x._value.shape, value), expanded=x._expanded)
    return Val(value)


_ON_OTHER_KINDS: dict[str, Callable[[Val], Val]] = {
    **dict.fromkeys(("ceil", "floor", "trunc", "round", "abs", "sign"), copy),
    "isnan": lambda x: answer(x, False),
    "isfinite": lambda x: answer(x, True),
    "signbit": lambda x: TABLE_OPS["lt"](x, 0),
}
"""What these rows compute for integers and bools, for which the op table has no code."""


def _apply(op: Op, operands: Sequence[Val]) -> Val:
    conditions = operands[:1] if op.promote is Promotion.SELECT else ()
    values = operands[len(conditions) :]
    if conditions and conditions[0]._dtype is not DataType.Bool:
        raise RuntimeError(f"the condition must be Bool, but is {conditions[0]._dtype.name}")
    dtype = _operand_type(op, values)
    if dtype.kind not in op.kinds:
        return _apply_to_other_kind(op, values, dtype)
    result = _emit(op, [*conditions, *(convert(value, dtype) for value in values)], op.result_type(dtype))
    return convert(result, values[0]._dtype) if op.promote is Promotion.KEEP else result


def _operand_type(op: Op, values: Sequence[Val]) -> DataType:
    if op.promote is Promotion.LOGICAL:
        return DataType.Bool
    if op.promote is Promotion.TO_FLOAT:
        return float_type(values)
    dtype = common_type(values)
    if op.name == "nextafter" and dtype.is_narrow:
        # A step taken in Float would be lost on the way back.
        raise RuntimeError(f"the operands must be Float or Double, but are {dtype.name}")
    return dtype if op.promote is Promotion.SELECT else dtype.compute_type


def _apply_to_other_kind(op: Op, values: Sequence[Val], dtype: DataType) -> Val:
    if op.name in _ON_OTHER_KINDS:
        return _ON_OTHER_KINDS[op.name](*values)
    if op.name == "bitwise_not" and dtype is DataType.Bool:
        return _apply(OPS["logical_not"], values)
    kinds = " or ".join(kind.name.lower() for kind in Kind if kind in op.kinds)
    raise RuntimeError(f"the operands must be {kinds}, but got {' and '.join(each._dtype.name for each in values)}")


def _emit(op: Op, operands: Sequence[Val], dtype: DataType) -> Val:
    """Builds the op on operands that have been promoted, broadcasting them by nvFuser's rules."""
    tensors = [each for each in operands if isinstance(each, TensorView)]
    if not tensors:
        return Val(arithmetic.apply(op.name, *(as_scalar(each, "an operand") for each in operands)))
    shape = common_shape([each._value.shape for each in tensors])
    values = [
        stretch(each._value, shape)
        if isinstance(each, TensorView)
        else as_element(as_scalar(each, "an operand"), each._dtype)
        for each in operands
    ]
    value = replace(primitives.pointwise(op.name, *values), shape=shape)
    return TensorView(value, dtype, expanded_dims(tensors, shape))


def _builder_op(op: Op) -> Callable[..., Val]:
    arity = op.arity

    def function(*operands: ValLike) -> Val:
        if len(operands) != arity:
            raise TypeError(f"takes {arity} operand{'s' * (arity > 1)}, but got {len(operands)}")
        return _apply(op, [as_val(each, f"operand {position}") for position, each in enumerate(operands)])

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = f"Elementwise `{op.name}` of tensors or scalars. Promotes to {op.promote.value}."
    return recorded(function)


TABLE_OPS: dict[str, Callable[..., Val]] = {
    name: _builder_op(op) for name, op in OPS.items() if op.promote is not Promotion.REINTERPRET
}


def rows(*names: str) -> list[Callable[..., Val]]:
    """The builder's ops for these rows of the op table."""
    return [TABLE_OPS[name] for name in names]
