"""Readable text for tensor values, as `explain` and `str(graph)` show them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from fusion.ir.dtypes import DataType
from fusion.ir.generator import GENERATOR
from fusion.ir.scalar import Scalar
from fusion.ir.tensor import Assert, Input, MultiResult, Operand, ResultOf, Scan, Tensor, TupleScan


def format_type(value: Operand) -> str:
    if isinstance(value, Scalar):
        return value.dtype.name
    if isinstance(value, MultiResult):
        return "tuple"
    return f"{value.dtype.name}[{', '.join(map(str, value.shape))}]"


def op_name(x: Tensor) -> str:
    if isinstance(x, Assert):
        return "assert"
    if isinstance(x, TupleScan):
        return "scan"
    if isinstance(x, ResultOf):
        return "result"
    return f"cum{x.op}" if isinstance(x, Scan) else getattr(x, "op", type(x).__name__.lower())


def format_operand(value: Operand, names: Mapping[Tensor, str]) -> str:
    if isinstance(value, Tensor):
        return names[value]
    plain = not value.is_constant or value.dtype in (DataType.Index, DataType.Float, DataType.Bool)
    return str(value) if plain else f"{value.dtype.name}({value.value!r})"


def format_parameter(value: Operand, names: Mapping[Tensor, str]) -> str:
    """An input of a graph, with its strides if it has been specialised."""
    text = f"{format_operand(value, names)}: {format_type(value)}"
    if not isinstance(value, Input) or not value.operands:
        return text
    offset = f" + {value.misalignment}" if value.misalignment else ""
    return f"{text} strides ({', '.join(map(str, value.scalars))}){offset}"


def format_definition(x: Tensor, names: Mapping[Tensor, str]) -> str:
    """The line that defines `x`, such as `t3: Float[n] = sum(t2, dims=(1,))`."""
    fields = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)[3:]}
    shown = {key: value for key, value in fields.items() if key not in ("op", "origin", "reason")}
    options = [f"{key}={value}" for key, value in shown.items() if value is not None and value is not False]
    operands = [format_operand(each, names) for each in x.operands if each not in GENERATOR]
    return f"{names[x]}: {format_type(x)} = {op_name(x)}({', '.join([*operands, *options])})"
