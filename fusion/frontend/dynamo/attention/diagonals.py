"""Proves that every query sees a key, by looking along one diagonal of the scores."""

from __future__ import annotations

import math

from fusion.ir import DataType, Kind, Scalar, Tensor
from fusion.ir.arithmetic import Rewriter
from fusion.ir.attention import Modifiers, Scores
from fusion.ir.index import flatten, less
from fusion.ir.movement import VIEWS, Index
from fusion.ir.scalar import TRUE, constant, variable, walk
from fusion.ir.tensor import Cat, Copy, Full, Gather, Iota, Pad, Pointwise, Shape
from fusion.scheduler.attention.bands import narrowed
from fusion.scheduler.inline import Inliner
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, load


def every_query_sees_a_key(modifiers: Modifiers, shape: Shape) -> bool:
    """True if no score can be -inf on the main diagonal, or on the one that ends at the last key."""
    formulas, index = _Formulas(), tuple(variable(f"i{dim}", x) for dim, x in enumerate(shape))
    if modifiers.scores is not None and formulas.may_hide(modifiers.scores, index):
        return False
    if modifiers.mask is None or (
        modifiers.mask.dtype is DataType.Float and not formulas.may_hide(modifiers.mask, index)
    ):
        return True
    queries, keys = shape[2:]
    diagonals = (index[2], index[2] + keys - queries) if less(queries, keys + 1) is TRUE else ()
    return any(_hides_nothing(formulas.element(modifiers.mask, (*index[:3], key))) for key in diagonals)


class _Formulas:
    def __init__(self) -> None:
        self._buffers: dict[Tensor, Buffer] = {}
        self._loads: set[Scalar] = set()
        self._inliner = Inliner(self._leaf, lambda x: x, math.inf)

    def element(self, x: Tensor, index: Index) -> Scalar:
        return narrowed(Rewriter(rule=_reflexive)(narrowed(self._inliner.element(x, index))))

    def may_hide(self, x: Tensor, index: Index) -> bool:
        """Whether a float expression has an infinite constant or a logarithm, or reads floats that differ by key."""
        return any(
            (abs(each.value) == math.inf if each.is_constant else each.op.startswith("log"))
            or (each in self._loads and bool(each.variables & index[3].variables))
            for each in walk([self._inliner.element(x, index)])
            if each.dtype.kind is Kind.FLOAT
        )

    def _leaf(self, x: Tensor, index: Index, guard: Scalar) -> Scalar | None:
        if isinstance(x, (*VIEWS, Cat, Copy, Full, Gather, Iota, Pad, Pointwise)):
            return None
        buffer = self._buffers.setdefault(x, Buffer(f"in{len(self._buffers)}", x.dtype, GLOBAL))
        if isinstance(x, Scores):
            return load(buffer, constant(0, DataType.Index))
        self._loads.add(element := load(buffer, flatten(index, x.shape), guard))
        return element


def _reflexive(x: Scalar) -> Scalar | None:
    """An integer equals itself, as the document of a query and that of its own key do."""
    is_reflexive = x.op in ("eq", "le", "ge") and x.args[0] is x.args[1] and x.args[0].dtype.kind is not Kind.FLOAT
    return TRUE if is_reflexive else None


def _hides_nothing(mask: Scalar) -> bool:
    return mask is TRUE if mask.dtype is DataType.Bool else mask.is_constant and mask.value > -math.inf
