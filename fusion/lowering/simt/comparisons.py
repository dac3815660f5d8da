"""Narrows comparisons of an index with 64-bit data to the width of an index, so a SIMD vector holds twice as many."""

from __future__ import annotations

from fusion.ir.arithmetic import Rewriter
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar, node
from fusion.lowering.simt.kernel import Kernel


def narrow_comparisons(kernel: Kernel) -> Kernel:
    return kernel.with_values(Rewriter(rule=_narrowed))


def _narrowed(x: Scalar) -> Scalar | None:
    """The comparison with its 64-bit side clamped. No index reaches an end of its type, so the result is the same."""
    if x.op not in ("eq", "ne", "lt", "le", "gt", "ge") or not any(map(_is_index, x.args)):
        return None
    sides = (
        each.args[0] if _is_index(each) else node("intrinsic", (each,), DataType.Index, "clamped<index_t>")
        for each in x.args
    )
    return node(x.op, tuple(sides), x.dtype)


def _is_index(x: Scalar) -> bool:
    return x.op == "cast" and x.dtype is DataType.Int and x.args[0].dtype is DataType.Index
