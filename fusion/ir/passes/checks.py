"""The checks on data that a graph makes, and the checks of divisors that eager adds on a CPU."""

from __future__ import annotations

from dataclasses import replace

from fusion.ir import index, primitives
from fusion.ir.dtypes import DataType, Kind
from fusion.ir.functions import ne
from fusion.ir.graph import Graph
from fusion.ir.ops import DIVISIONS
from fusion.ir.scalar import TRUE, Scalar
from fusion.ir.tensor import Assert, Gather, Pointwise, Scatter, Tensor

ZERO_DIVISION = "ZeroDivisionError: an integer was divided by zero"


def is_check(x: Tensor) -> bool:
    """Whether computing `x` can fail, given bad data."""
    return isinstance(x, Assert | Scatter) or (isinstance(x, Gather) and not x.in_range)


def with_checked_divisors(graph: Graph) -> Graph:
    """Makes an integer division by zero an error, as it is in eager on a CPU."""

    def check(x: Tensor) -> Tensor:
        if not (isinstance(x, Pointwise) and x.op in DIVISIONS and x.dtype.kind is Kind.INTEGER):
            return x
        dividend, divisor = x.operands
        if isinstance(divisor, Scalar):
            if _is_nonzero(divisor):
                return x
            divisor = primitives.full(x.shape, divisor)
        return replace(x, operands=(dividend, primitives.require(divisor, ne(divisor, 0), ZERO_DIVISION)))

    return graph.rewritten(check)


def _is_nonzero(x: Scalar) -> bool:
    if x.op == "cast" and x.args[0].dtype is DataType.Index:
        return index.less(0, x.args[0]) is TRUE
    return x.is_constant and x.value != 0
