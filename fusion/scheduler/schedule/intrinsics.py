"""Scalar ops that exist only inside kernels: run-time checks, calls of the prelude, and FMAs."""

from __future__ import annotations

from collections.abc import Iterable

from fusion.ir.arithmetic import apply
from fusion.ir.dtypes import DataType, Kind
from fusion.ir.scalar import TRUE, Scalar, node, walk


def checked(position: Scalar, extent: Scalar, guard: Scalar) -> Scalar:
    """An integer from a tensor, as an index. Where `guard` is true, a value outside `range(extent)` traps."""
    return node("checked", (position, extent, guard), DataType.Index)


def bounded(position: Scalar, extent: Scalar) -> Scalar:
    """An integer that is sure to be in `range(extent)`, as an index. The extent only tells how wide indices must be."""
    return node("bounded", (position, extent), DataType.Index)


def asserted(value: Scalar, holds: Scalar, guard: Scalar, message: str) -> Scalar:
    """Passes `value` through, but traps with `message` where `guard` is true and `holds` is false."""
    return value if holds is TRUE else node("asserted", (value, holds, guard), value.dtype, message)


TRAPPING_OPS = ("checked", "asserted")
"""The scalar ops that have an effect, and so may be evaluated only where the program evaluates them."""


def can_trap(roots: Iterable[Scalar]) -> bool:
    return any(x.op in TRAPPING_OPS for x in walk(roots))


def intrinsic(function: str, *args: Scalar) -> Scalar:
    """A call of a pure function of the prelude, whose result has the type of its first argument."""
    return node("intrinsic", args, args[0].dtype, function)


def fusible_product(a: Scalar, b: Scalar) -> Scalar:
    """The product `a * b`, marked so that `apply_with_fma` may contract it into an FMA."""
    return apply("mul", a, b, approximate=True)


def is_fusible_product(x: Scalar) -> bool:
    return x.op == "mul" and x.attr is not None and x.dtype.kind is Kind.FLOAT


def apply_with_fma(op: str, a: Scalar, b: Scalar) -> Scalar:
    """Applies a binary op. An addition or a subtraction of a fusible product becomes an FMA, and nothing else does."""
    if op in ("add", "sub") and is_fusible_product(a):
        return intrinsic("multiply_add", *a.args, b if op == "add" else apply("neg", b))
    if op in ("add", "sub") and is_fusible_product(b):
        return intrinsic("multiply_add", b.args[0] if op == "add" else apply("neg", b.args[0]), b.args[1], a)
    return apply(op, a, b)


def is_random(roots: Iterable[Scalar]) -> bool:
    """True if any of the expressions draws a random number."""
    return any(x.op == "intrinsic" and x.attr.startswith(("uniform", "normal")) for x in walk(roots))
