"""The checks that eager makes on data, for the rows and the decompositions that would otherwise lose them."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fusion.frontend.dynamo.ops.table import Result, Value, imports
from fusion.ir import DataType, Kind, Scalar, Tensor, primitives
from fusion.ir.functions import broadcast_to, is_between, isfinite, ne
from fusion.ir.passes.checks import ZERO_DIVISION
from fusion.ir.scalar import constant
from fusion.ir.tensor import Assert, Full


@torch.library.custom_op("fusion::require", mutates_args=())
def require(x: torch.Tensor, condition: torch.Tensor, message: str) -> torch.Tensor:
    """`Assert` as a custom op, for code that torch traces. The condition broadcasts to `x`. It has no gradient."""
    torch.ops.aten._assert_async.msg(condition.all(), message)
    return x.clone()


require.register_fake(lambda x, condition, message: torch.empty_like(x))
REQUIRE = torch.ops.fusion.require


def require_probabilities(x: torch.Tensor, message: str) -> torch.Tensor:
    """Returns `x`, with a check that every element lies between 0 and 1."""
    checked: torch.Tensor = require(x, (x >= 0) & (x <= 1), message)
    return checked


@imports(REQUIRE)
def _require(out: Result, x: Tensor, condition: Tensor, message: str) -> Tensor:
    return primitives.require(x, broadcast_to(condition, x.shape), message)


@dataclass(frozen=True, eq=False, repr=False)
class CpuAssert(Assert):
    """A check that eager makes only on a CPU. The importer drops it from a graph for a GPU."""


def require_as_cpu_eager(x: Tensor, condition: Tensor, message: str) -> Tensor:
    return CpuAssert((condition, x, x), x.shape, x.dtype, "where", message=message)


def is_position(positions: Tensor, extent: Scalar) -> Tensor:
    """Whether each index is in `range(extent)`."""
    return is_between(primitives.cast(positions, DataType.Int), 0, extent - 1)


def as_divisor(x: Tensor) -> Tensor:
    """Adds a check that an integer divisor is not zero. Eager raises for that on a CPU, and not on a GPU."""
    is_safe_number = isinstance(x, Full) and x.scalars[0] is not constant(0, x.dtype)  # `Refusals` guards a symbol.
    if x.dtype.kind is not Kind.INTEGER or is_safe_number:
        return x
    return require_as_cpu_eager(x, ne(x, 0), ZERO_DIVISION)


def held_by(dtype: DataType, value: Value) -> Value:
    """Adds a check that a 0-d tensor fits `dtype`, for the ops that read it as a number and raise if it overflows."""
    if not isinstance(value, Tensor) or DataType.Bool in (dtype, value.dtype):
        return value
    source, target = (_limits(each) for each in (value.dtype, dtype))
    if value.dtype.kind <= dtype.kind and source.max <= target.max:
        return value
    wide = primitives.cast(value, value.dtype.compute_type if value.dtype.kind is dtype.kind else DataType.Double)
    fits = is_between(wide, target.min, target.max)
    if dtype.kind is Kind.FLOAT:
        fits = fits | ~isfinite(wide)
    return primitives.require(value, fits, f"value cannot be converted to type {dtype.torch_dtype} without overflow")


def _limits(dtype: DataType) -> torch.finfo | torch.iinfo:
    return (torch.finfo if dtype.kind is Kind.FLOAT else torch.iinfo)(dtype.torch_dtype)
