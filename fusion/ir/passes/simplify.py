"""The graph simplifier: folding, algebra, common subexpressions and dead code.

Every rule holds for inf, NaN and both zeros. It takes specialised graphs, in which a symbolic extent is never 0 or 1.
It may turn an output into an input or into another output, so planning first decides which outputs need memory of their
own.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import replace

from fusion.ir import arithmetic, primitives
from fusion.ir.attention import Attention, AttentionNode
from fusion.ir.dtypes import DataType, Kind
from fusion.ir.functions import rsqrt, sqrt, where
from fusion.ir.graph import Graph
from fusion.ir.movement import VIEWS
from fusion.ir.ops import DIVISIONS, REDUCTIONS
from fusion.ir.passes.precision import pin
from fusion.ir.scalar import ONE, TRUE, ZERO, Scalar, constant
from fusion.ir.tensor import (
    Assert,
    Broadcast,
    Cat,
    Copy,
    Full,
    Input,
    Matmul,
    Membership,
    MultiResult,
    Pad,
    Permute,
    Pointwise,
    Reduce,
    Reshape,
    ResultOf,
    Scan,
    Scatter,
    Search,
    SegmentedReduce,
    Slice,
    Tensor,
    elementwise,
    with_extent,
)
from fusion.ir.values import same

E4M3_MAX = 448
"""The number at which a cast to E4M3 saturates."""
_HALVES = (DataType.BFloat16, DataType.Half)


def simplify(graph: Graph) -> Graph:
    seen: dict[object, Tensor] = {}

    def visit(x: Tensor) -> Tensor:
        if isinstance(x, Input):
            return x
        while (simpler := next((found for rule in RULES if (found := rule(x)) is not None), None)) is not None:
            is_pinned = isinstance(x, Pointwise) and x.pinned and x.op in ("div", "pow")  # These turn into other ops.
            x = pin([simpler], x.tensors, exact=True)[0] if is_pinned else simpler
        if isinstance(x, Input):
            return x
        return seen.setdefault((type(x), *(getattr(x, field.name) for field in dataclasses.fields(x))), x)

    return graph.rewritten(visit)


def fold_empty(x: Tensor) -> Tensor | None:
    """Replaces an empty value, or an op on an empty operand, by a constant or by what remains of its operands."""
    if isinstance(x, Input | Full | MultiResult):
        return None
    if ZERO in x.shape:
        return primitives.full(x.shape, constant(0, x.dtype))
    if isinstance(x, ResultOf) and isinstance(x.source, AttentionNode) and ZERO in x.source.score_shape:
        is_row_max = isinstance(x.source, Attention) and x.position == 1
        return primitives.full(x.shape, constant(-math.inf if is_row_max else 0, x.dtype))
    if not any(ZERO in operand.shape for operand in x.tensors):
        return None
    match x:
        case Reduce() | SegmentedReduce():
            return primitives.full(x.shape, constant(REDUCTIONS[x.op].identity(x.dtype), x.dtype))
        case Matmul() | Search():
            return primitives.full(x.shape, constant(0, x.dtype))
        case Membership():
            return primitives.full(x.shape, constant(-1, x.dtype))
        case Pad():
            return primitives.full(x.shape, x.scalars[0])
        case Cat():
            return replace(x, operands=tuple(part for part in x.tensors if ZERO not in part.shape))
        case Scatter():
            return x.source
    return None


def fold_uniform(x: Tensor) -> Tensor | None:
    """Replaces `Full` operands by their scalars, and folds an op whose operands are all scalars."""
    if isinstance(x, VIEWS) and isinstance(x.source, Full):
        return replace(x.source, shape=x.shape)
    if not isinstance(x, Pointwise) or not any(isinstance(operand, Full) for operand in x.operands):
        return None
    operands = tuple(operand.scalars[0] if isinstance(operand, Full) else operand for operand in x.operands)
    scalars = [operand for operand in operands if isinstance(operand, Scalar)]
    if len(scalars) < len(operands):
        return replace(x, operands=operands)
    if isinstance(x, Assert) and scalars[0] is not TRUE:
        return None
    if x.dtype.kind is Kind.INTEGER and (x.op in DIVISIONS or scalars[0].dtype.kind is Kind.FLOAT):
        return None  # The host would raise where a kernel carries on: on a zero divisor, or a cast of NaN.
    value = arithmetic.cast(scalars[0], x.dtype) if x.op == "cast" else arithmetic.apply(x.op, *scalars)
    return primitives.full(x.shape, value)


def drop_identities(x: Tensor) -> Tensor | None:
    """Removes an op that moves or reduces nothing."""
    match x:
        case Copy(boundary=False) | Cat(operands=[_]):
            return x.source
        case Broadcast() | Reshape() if x.shape == x.source.shape:
            return x.source
        case Permute() if list(x.dims) == sorted(x.dims):
            return x.source
        case Slice() | Pad() if x.shape == x.source.shape and all(start is ZERO for start in x.scalars[-x.rank :]):
            return x.source
        case Reduce() if all(x.source.shape[dim] is ONE for dim in x.dims):
            return primitives.reshape(x.source, x.shape)
        case Scan() if x.shape[x.dim] is ONE:
            return x.source
    return None


def compose_movements(x: Tensor) -> Tensor | None:
    """Merges two consecutive reshapes, permutes or broadcasts."""
    match x, x.operands[0] if x.operands else None:
        case Reshape(), Reshape() as inner:
            return primitives.reshape(inner.source, x.shape)
        case Permute(dims=dims), Permute() as inner:
            return primitives.permute(inner.source, [inner.dims[dim] for dim in dims])
        case Broadcast(dims=dims), Broadcast() as inner:
            return primitives.broadcast(inner.source, x.shape, [dims[dim] for dim in inner.dims])
    return None


def unjoin(x: Tensor) -> Tensor | None:
    """Replaces a slice that is exactly one operand of a `Cat` by that operand."""
    if not isinstance(x, Slice) or not isinstance(joined := x.source, Cat):
        return None
    start = ZERO
    for part in joined.tensors:
        if x.shape == part.shape and x.scalars == with_extent([ZERO] * x.rank, joined.dim, start):
            return part
        start += part.shape[joined.dim]
    return None


def _is(operand: object, number: float) -> bool:
    if not (isinstance(operand, Scalar) and operand.is_constant):
        return False
    return same(operand.value, float(number)) if operand.dtype.kind is Kind.FLOAT else operand.value == number


def apply_algebra(x: Tensor) -> Tensor | None:
    if not isinstance(x, Pointwise) or not x.tensors:
        return None
    match x.op, *x.operands:
        case "cast", Pointwise(op="cast") as inner if arithmetic.is_exact_cast(inner.source.dtype, inner.dtype):
            return primitives.cast(inner.source, x.dtype)
        # Adding +0.0 is no identity: it turns -0.0 into +0.0.
        case ("add", Tensor() as a, b) | ("add", b, Tensor() as a) if _is(b, -0.0):
            return a
        case "sub", Tensor() as a, b if _is(b, 0.0):
            return a
        case ("mul" | "div" | "pow", Tensor() as a, b) | ("mul", b, Tensor() as a) if _is(b, 1):
            return a
        case "div", Tensor() as a, Scalar(op="const") as b if _has_exact_reciprocal(b):
            return a * float(1 / b.value)
        case "pow", Tensor() as a, Scalar(op="const") as b if b.value in _POWERS and not x.dtype.is_narrow:
            return _POWERS[b.value](a) if b.value in (2, 3) or x.dtype.kind is Kind.FLOAT else None
        case "where", Scalar(op="const") as test, _, _ if test.value or not isinstance(x, Assert):
            chosen = x.operands[1 if test.value else 2]
            return chosen if isinstance(chosen, Tensor) else primitives.full(x.shape, chosen)
    return None


def drop_idle_roundings(x: Tensor) -> Tensor | None:
    """Removes what cannot change a narrow float: a rounding of a value that fits, and a clamp that a cast repeats."""
    match x:
        case Pointwise(op="cast", dtype=DataType.Float, operands=[Pointwise(op="cast", operands=[wide]) as rounded]):
            if isinstance(wide, Tensor) and rounded.dtype in _HALVES and _fits(wide, rounded.dtype):
                return wide
        case Pointwise(op="cast", operands=[Pointwise(op=op, operands=[Tensor() as unclamped, Scalar() as limit])]):
            is_clamp = op in ("minimum", "maximum") and limit.is_constant and x.dtype is DataType.Float8_e4m3fn
            if is_clamp and (limit.value if op == "minimum" else -limit.value) >= E4M3_MAX:
                return replace(x, operands=(unclamped,))
    return None


def _fits(x: Tensor, dtype: DataType) -> bool:
    """Whether `x` is a Float that only changes the sign of widened values of `dtype`, or picks among them and zero."""
    if not (isinstance(x, Pointwise) and x.op in ("abs", "neg", "minimum", "maximum") and x.dtype is DataType.Float):
        return False
    is_widened = (
        isinstance(each, Pointwise) and each.op == "cast" and each.source.dtype is dtype for each in x.tensors
    )
    return all(is_widened) and all(_is(each, 0.0) for each in x.scalars)


def find_sigmoids(x: Tensor) -> Tensor | None:
    """Rewrites `1 / (1 + exp(-a))` as `sigmoid(a)`, which is that formula. SiLU's gradient then shares SiLU's own."""
    match x:
        case Pointwise(op="div", pinned=False, operands=(one, Pointwise(op="add") as total)) if _is(one, 1):
            match total.tensors:
                case (Pointwise(op="exp", operands=(Pointwise(op="neg") as negated,)),):
                    is_logistic = any(_is(each, 1) for each in total.operands) and not x.dtype.is_narrow
                    return elementwise("sigmoid", negated.source) if is_logistic else None
    return None


def scale_masks(x: Tensor) -> Tensor | None:
    """Rewrites dropout's `a * mask * scale` as `a * where(mask, scale, 0)`, which saves a multiplication."""
    match x:
        case Pointwise(op="mul", operands=(Pointwise(op="mul") as masked, Scalar(op="const") as scale)):
            if x.dtype is DataType.Float and 0 < scale.value < math.inf and len(masked.tensors) == 2:
                for a, mask in (masked.tensors, masked.tensors[::-1]):
                    if isinstance(mask, Pointwise) and mask.op == "cast" and mask.source.dtype is DataType.Bool:
                        return a * where(mask.source, scale, 0)
    return None


def _has_exact_reciprocal(divisor: Scalar) -> bool:
    if divisor.dtype not in (DataType.Float, DataType.Double):
        return False
    mantissa, exponent = math.frexp(divisor.value)
    return abs(mantissa) == 0.5 and abs(exponent) < 126


# The exponents that torch also computes without `pow`, so that the corner cases are eager's.
_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: sqrt,
    -0.5: rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}

RULES = (
    fold_empty,
    fold_uniform,
    drop_identities,
    compose_movements,
    unjoin,
    apply_algebra,
    drop_idle_roundings,
    find_sigmoids,
    scale_masks,
)
