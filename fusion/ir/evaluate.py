"""Evaluates scalar expressions on the host, to fold constants and to compute shapes, grids and kernel arguments."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from fusion.ir.dtypes import DataType, Kind
from fusion.ir.ops import DIVISIONS, OPS, represent
from fusion.ir.scalar import Scalar
from fusion.ir.values import Number, Value

_FORMS: dict[str, Callable[..., Any]] = {
    "product": lambda *factors: math.prod(factors),
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "negative": lambda a: a < 0,
    "all": lambda *tests: all(tests),
}


def divides_by_zero(name: str, last_operand: Number, operand_type: DataType) -> bool:
    """Whether the op is an integer division by zero. The host raises for that, where a kernel carries on."""
    return name in DIVISIONS and operand_type.kind is Kind.INTEGER and last_operand == 0


def evaluate_op(name: str, values: Sequence[Any], operand_type: DataType) -> Number:
    """A row of the op table on numbers, with the rounding and wrapping of `operand_type`."""
    op = OPS[name]
    if op.host is not None:
        return represent(op.host(*values), op.result_type(operand_type))
    if divides_by_zero(name, values[-1], operand_type):
        raise RuntimeError(f"integer division of {values[0]} by zero")
    operands = (torch.tensor(value, dtype=op.compute_type(operand_type).torch_dtype, device="cpu") for value in values)
    return represent(op.reference(*operands).item(), op.result_type(operand_type))


class Evaluator:
    """Evaluates expressions under one binding of their symbols, each node once."""

    def __init__(self, bindings: Mapping[Scalar, Value] | Iterable[tuple[Scalar, Value]] = ()) -> None:
        self._known: dict[Scalar, Any] = dict(bindings)

    def bind(self, symbol: Scalar, value: Value) -> None:
        self._known[symbol] = value

    def __call__(self, root: Scalar) -> Any:
        known, stack = self._known, [root]
        while root not in known:
            current = stack[-1]
            if current.op in ("symbol", "variable"):
                raise RuntimeError(f"{current.name} has no value: it is not an input of this definition")
            if waiting := next((arg for arg in current.args if arg not in known), None):
                stack.append(waiting)
            else:
                known[stack.pop()] = compute(current, [known[arg] for arg in current.args])
        return known[root]

    def symbols(self) -> dict[Scalar, Value]:
        """The value of each symbol that has been bound."""
        return {x: value for x, value in self._known.items() if x.op == "symbol"}

    def all(self, roots: Iterable[Scalar]) -> tuple[Any, ...]:
        return tuple(map(self, roots))


def compute(current: Scalar, values: list[Any]) -> Any:
    """Evaluates one node, given the values of its arguments."""
    if current.op == "const":
        return current.attr
    if current.op == "sum":
        return sum(map(operator.mul, values, current.attr))
    if current.op == "cast":
        return represent(values[0], current.dtype)
    if current.op in _FORMS:
        return _FORMS[current.op](*values)
    return evaluate_op(current.op, values, current.args[-1].dtype)
