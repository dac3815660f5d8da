"""Proves that a mask leaves every query a key, by looking along one diagonal."""

from __future__ import annotations

import math

from fusion.ir import DataType, Kind, Scalar, Tensor
from fusion.ir.arithmetic import Rewriter
from fusion.ir.index import flatten, less
from fusion.ir.movement import VIEWS, Index
from fusion.ir.scalar import TRUE, variable
from fusion.ir.tensor import Cat, Copy, Full, Gather, Iota, Pad, Pointwise, Shape
from fusion.scheduler.attention.bands import narrowed
from fusion.scheduler.inline import Inliner
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, load


def every_query_sees_a_key(mask: Tensor | None, shape: Shape) -> bool:
    """True if no element of the main diagonal, or of the one that ends at the last key, can be hidden by -inf."""
    if mask is None:
        return True
    buffers: dict[Tensor, Buffer] = {}

    def leaf(x: Tensor, index: Index, guard: Scalar) -> Scalar | None:
        if isinstance(x, (*VIEWS, Cat, Copy, Full, Gather, Iota, Pad, Pointwise)):
            return None
        return load(buffers.setdefault(x, Buffer(f"in{len(buffers)}", x.dtype, GLOBAL)), flatten(index, x.shape), guard)

    inliner, index = Inliner(leaf, lambda x: x, math.inf), [variable(f"i{dim}", x) for dim, x in enumerate(shape[:3])]
    queries, keys = shape[2:]
    diagonals = (index[2], index[2] + keys - queries) if less(queries, keys + 1) is TRUE else ()
    formulas = (Rewriter(rule=_reflexive)(narrowed(inliner.element(mask, (*index, key)))) for key in diagonals)
    return any(_is_never_hidden(narrowed(x)) for x in formulas)


def _reflexive(x: Scalar) -> Scalar | None:
    """An integer equals itself, as the document of a query and that of its own key do."""
    is_reflexive = x.op in ("eq", "le", "ge") and x.args[0] is x.args[1] and x.args[0].dtype.kind is not Kind.FLOAT
    return TRUE if is_reflexive else None


def _is_never_hidden(x: Scalar) -> bool:
    if x.dtype is DataType.Bool:
        return x is TRUE
    if x.op == "cast" and x.args[0].dtype.kind is Kind.FLOAT and x.args[0].dtype.itemsize <= x.dtype.itemsize:
        return _is_never_hidden(x.args[0])
    return all(map(_is_never_hidden, x.args[1:])) if x.op == "where" else x.is_constant and x.value > -math.inf
