"""An attention node as scalar expressions. Like `Formulas`, they are equal for equal layers, and key the kernels."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar, cast

from fusion.ir.arithmetic import all_of, conjuncts
from fusion.ir.dtypes import DataType
from fusion.ir.index import negative
from fusion.ir.scalar import Scalar, find, walk
from fusion.scheduler.schedule.buffers import Buffer, read
from fusion.scheduler.schedule.computes import Rewrite, Store
from fusion.scheduler.schedule.nest import Axis

Same = TypeVar("Same")


def _value(name: str, dtype: DataType = DataType.Float) -> Scalar:
    return read(Buffer(name, dtype))


# What a kernel has in registers, for formulas to read.
SCORE, D_SCORE = _value("score"), _value("d_score")
"""The argument of the score function, and the gradient of its result."""
PRODUCT, D_WEIGHT = _value("product"), _value("d_weight")
"""An element of `q @ k.T`, and one of `d_output @ v.T`."""
INSIDE = _value("inside", DataType.Bool)
"""False where a tile overhangs the end of the queries or of the keys."""
OUTPUT, ROW_MAX, LOG_SUM = FORWARD_RESULTS = tuple(map(_value, ("output", "row_max", "log_sum")))
D_QUERY, D_KEY, D_VALUE = GRADIENT_RESULTS = tuple(map(_value, ("d_query", "d_key", "d_value")))


class Matrix(NamedTuple):
    """A tensor of [batch, head, rows, dim] that a kernel loads in tiles, or whose indices one of its results has."""

    name: str
    element: Scalar
    batch: Axis
    head: Axis
    rows: Axis
    dim: Axis

    @property
    def axes(self) -> tuple[Axis, Axis, Axis, Axis]:
        return self[2:]


@dataclass(frozen=True)
class Gradients:
    """The further formulas of the backward pass."""

    d_output: Scalar
    row_max: Scalar
    log_sum: Scalar
    delta: Scalar
    derivative: Scalar
    """The gradient of `SCORE`, from it and from `D_SCORE`."""
    captured: tuple[Store, ...]
    """What each score adds to the gradients of the tensors that the score function reads."""
    deterministic: bool


@dataclass(frozen=True)
class AttentionFormulas:
    """The loads `k` and `v`, and their gradients, are indexed by `key_head`. All else is indexed by `head`."""

    batch: Axis
    head: Axis
    key_head: Axis
    query: Axis
    key: Axis
    dim: Axis
    value_dim: Axis
    q: Scalar
    k: Scalar
    v: Scalar
    scale: Scalar
    score: Scalar
    band: tuple[Scalar, ...]
    """The indices that are all negative where a key may be seen. A mask with a summary has none."""
    mask: Scalar
    """The rest of the mask: Bool, or a Float to add."""
    summary: Scalar | None
    """The kind of the tile that holds a query and a key."""
    keep: Scalar
    keep_scale: Scalar
    stores: tuple[Store, ...]
    """The stores of the results that are used. Each reads one of `FORWARD_RESULTS` or of `GRADIENT_RESULTS`."""
    gradients: Gradients | None = None
    batch_invariant: bool = False

    @property
    def dtype(self) -> DataType:
        return self.q.dtype

    @property
    def queries(self) -> Matrix:
        return Matrix("q", self.q, self.batch, self.head, self.query, self.dim)

    @property
    def keys(self) -> Matrix:
        return Matrix("k", self.k, self.batch, self.key_head, self.key, self.dim)

    @property
    def values(self) -> Matrix:
        return Matrix("v", self.v, self.batch, self.key_head, self.key, self.value_dim)

    @property
    def outputs(self) -> Matrix:
        """The output or, in the backward pass, its gradient."""
        element = self.gradients.d_output if self.gradients else OUTPUT
        return Matrix("d_output", element, self.batch, self.head, self.query, self.value_dim)

    @property
    def group(self) -> Scalar:
        """The number of query heads that share a key head."""
        return self.head.extent // self.key_head.extent

    @property
    def is_visible(self) -> Scalar:
        """The test that a query sees a key. An added mask is no part of it."""
        return all_of([*map(negative, self.band), *[self.mask] * (self.mask.dtype is DataType.Bool)])

    @property
    def is_live(self) -> Scalar:
        """False for a key that data hides from all queries, such as one past a cache's length. It may hold anything."""
        by_query = self.query.index.variables | (self.head.index.variables - self.key_head.index.variables)
        return all_of(x for x in conjuncts(self.is_visible) if not x.variables & by_query and find("load", [x]))

    def store_of(self, result: Scalar) -> Store | None:
        return next((each for each in self.stores if result in walk([each.value])), None)

    def map(self, rewrite: Rewrite) -> AttentionFormulas:
        """Rewrites every expression, and the extents of the axes."""
        return _mapped(self, rewrite)


def _mapped(x: Same, rewrite: Rewrite) -> Same:
    result: object = x
    if isinstance(x, Scalar):
        result = rewrite(x)
    elif isinstance(x, tuple):
        result = tuple(_mapped(each, rewrite) for each in x)
    elif isinstance(x, Store):
        result = x.map(rewrite)
    elif isinstance(x, Axis | Gradients | AttentionFormulas):
        result = replace(x, **{each.name: _mapped(getattr(x, each.name), rewrite) for each in dataclasses.fields(x)})
    return cast(Same, result)
