"""Computes: what a stage does at each iteration of its loop nest.

Each holds scalar expressions over the indices of the nest's axes. Tensors have become loads, and any value that no
stage computes has been inlined where it is used.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

from fusion.ir.arithmetic import apply
from fusion.ir.combining import CombineFunction
from fusion.ir.dtypes import DataType
from fusion.ir.ops import REDUCTIONS
from fusion.ir.scalar import Scalar, constant
from fusion.scheduler.schedule.buffers import Buffer, read
from fusion.scheduler.schedule.intrinsics import apply_with_fma

Scalars: TypeAlias = tuple[Scalar, ...]


@dataclass(frozen=True)
class Combiner:
    """How two partial results of a reduction combine. A partial result has one component or several."""

    ops: tuple[str, ...]
    """The reduction op of each component, as a key of `REDUCTIONS`."""
    rebase: Callable[[Scalars, Scalars], Scalar] | None = None
    """Set for an online reduction, whose last component is relative to the others.

    Online softmax is one: its sum of exponentials is relative to its maximum. The other components are combined first,
    and `rebase(partial, combined)` then gives a partial result's last component relative to the combined ones.
    """

    def combine(self, first: Scalars, second: Scalars) -> Scalars:
        ops = [REDUCTIONS[name].combine for name in self.ops]
        combined = tuple(map(apply_with_fma, ops, first, second))
        if self.rebase is None:
            return combined
        return *combined[:-1], apply_with_fma(
            ops[-1], self.rebase(first, combined[:-1]), self.rebase(second, combined[:-1])
        )

    def identity(self, dtypes: Iterable[DataType]) -> Scalars:
        pairs = zip(self.ops, dtypes, strict=True)
        return tuple(constant(REDUCTIONS[name].identity(dtype), dtype) for name, dtype in pairs)


@dataclass(frozen=True, kw_only=True)
class OrderedCombiner(Combiner):
    """Combines tuples by a function that need not commute, so only a scan can use it. `ops` are those of the function.

    The function has no known identity. So a partial result has one more component, which is false while it is empty.
    """

    function: CombineFunction

    def combine(self, first: Scalars, second: Scalars) -> Scalars:
        (*earlier, has_earlier), (*later, has_later) = first, second
        choices = zip(earlier, later, self.function(earlier, later), strict=True)
        values = (apply("where", has_later, apply("where", has_earlier, both, b), a) for a, b, both in choices)
        return *values, apply("logical_or", has_earlier, has_later)

    def identity(self, dtypes: Iterable[DataType]) -> Scalars:
        return tuple(constant(0, dtype) for dtype in dtypes)


Rewrite: TypeAlias = Callable[[Scalar], Scalar]


@dataclass(frozen=True)
class Store:
    """Writes `value` to the element of `buffer` at `offset`."""

    buffer: Buffer
    offset: Scalar
    value: Scalar

    @property
    def expressions(self) -> Scalars:
        return self.offset, self.value

    def map(self, rewrite: Rewrite) -> Store:
        return Store(self.buffer, rewrite(self.offset), rewrite(self.value))


@dataclass(frozen=True)
class Define:
    """Computes `value` into a buffer, for later stages to `read`."""

    buffer: Buffer
    value: Scalar

    @property
    def expressions(self) -> Scalars:
        return (self.value,)

    def map(self, rewrite: Rewrite) -> Define:
        return Define(self.buffer, rewrite(self.value))


@dataclass(frozen=True)
class Accumulate:
    """Reduces `values` along the stage's reduced axes, for later stages to `read`."""

    buffers: tuple[Buffer, ...]
    values: Scalars
    combiner: Combiner

    @property
    def expressions(self) -> Scalars:
        return self.values

    def map(self, rewrite: Rewrite) -> Accumulate:
        return replace(self, values=tuple(map(rewrite, self.values)))


@dataclass(frozen=True)
class PrefixScan:
    """Computes the inclusive scan of `values` along the stage's scanned axes, for later stages to `read`."""

    buffers: tuple[Buffer, ...]
    values: Scalars
    combiner: Combiner
    carry: tuple[Buffer, ...]
    """The total of all that precedes the current chunk. An earlier stage initialises it, and each chunk updates it."""

    @property
    def expressions(self) -> Scalars:
        return *self.values, *map(read, self.carry)

    def map(self, rewrite: Rewrite) -> PrefixScan:
        return replace(self, values=tuple(map(rewrite, self.values)))


@dataclass(frozen=True)
class Prefetch:
    """Prefetches `count` elements from `offset` on into L2. Addresses outside the buffer are skipped."""

    buffer: Buffer
    offset: Scalar
    count: int

    @property
    def expressions(self) -> Scalars:
        return (self.offset,)

    def map(self, rewrite: Rewrite) -> Prefetch:
        return replace(self, offset=rewrite(self.offset))


Compute: TypeAlias = Store | Define | Accumulate | PrefixScan | Prefetch


def targets(compute: Compute) -> tuple[Buffer, ...]:
    """The buffers that a compute writes."""
    if isinstance(compute, Prefetch):
        return ()
    return compute.buffers if isinstance(compute, Accumulate | PrefixScan) else (compute.buffer,)


def expressions(computes: Iterable[Compute]) -> list[Scalar]:
    return [expression for compute in computes for expression in compute.expressions]
