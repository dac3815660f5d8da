"""A schedule is data: stages, each a loop nest and what is computed at each point of it.

What is computed is a scalar expression over the indices of the nest's axes. Tensors have become loads, and values that
no stage computes have been written out where they are used.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from fusion.ir.arithmetic import apply
from fusion.ir.dtypes import DataType, Kind
from fusion.ir.ops import REDUCTIONS
from fusion.ir.scalar import ONE, TRUE, Scalar, constant, node, walk
from fusion.scheduler.schedule.nest import Axis, Nest

MemoryType = enum.Enum("MemoryType", ["local", "shared", "global", "tensor", "symmetric"])
LOCAL, SHARED, GLOBAL = MemoryType.local, MemoryType.shared, MemoryType["global"]


@dataclass(frozen=True, repr=False)
class Buffer:
    name: str
    dtype: DataType
    memory: MemoryType = LOCAL
    size: Scalar = field(default=ONE)
    """The elements that it spans. Lowering works that out for the buffer of a `Define` or an `Accumulate`."""
    misalignment: int = 0
    """The elements between the last 16-byte boundary and its first element."""
    accumulates: bool = False
    """Whether a store adds to the element, atomically, instead of replacing it."""
    alignment: int = 16
    """In shared memory, the bytes that its address is a multiple of."""
    overlays: Buffer | None = None
    """In shared memory, the buffer whose room it takes once that is no longer needed."""

    def __repr__(self) -> str:
        return self.name


def load(buffer: Buffer, offset: Scalar, guard: Scalar = TRUE) -> Scalar:
    """The element at `offset`. Where `guard` is false, memory is not touched and the value is zero."""
    return node("load", (offset, guard), buffer.dtype, buffer)


def read(buffer: Buffer, *point: Scalar) -> Scalar:
    """What another stage computed: at the reader's own point, or else at `point` on that stage's root axes."""
    return node("read", point, buffer.dtype, buffer)


def checked(position: Scalar, extent: Scalar, guard: Scalar) -> Scalar:
    """An integer from a tensor as an index. Where `guard` holds, a value outside `range(extent)` traps."""
    return node("checked", (position, extent, guard), DataType.Index)


def asserted(value: Scalar, holds: Scalar, guard: Scalar, message: str) -> Scalar:
    """`value`. Where `guard` is true and `holds` is not, it traps with `message`."""
    return value if holds is TRUE else node("asserted", (value, holds, guard), value.dtype, message)


TRAPPING_OPS = ("checked", "asserted")
"""The scalar ops that have an effect, and so may be evaluated only where the program evaluates them."""


def can_trap(roots: Iterable[Scalar]) -> bool:
    return any(x.op in TRAPPING_OPS for x in walk(roots))


def intrinsic(function: str, *args: Scalar) -> Scalar:
    """A call of a pure function of the prelude, whose result has the type of its first argument."""
    return node("intrinsic", args, args[0].dtype, function)


def product_term(a: Scalar, b: Scalar) -> Scalar:
    """A product that `contracted` may fuse into an addition."""
    return apply("mul", a, b, approximate=True)


def is_product_term(x: Scalar) -> bool:
    return x.op == "mul" and x.attr is not None and x.dtype.kind is Kind.FLOAT


def contracted(op: str, a: Scalar, b: Scalar) -> Scalar:
    """A row of the op table. An addition or a subtraction of a product term becomes an FMA, and nothing else does."""
    if op in ("add", "sub") and is_product_term(a):
        return intrinsic("multiply_add", *a.args, b if op == "add" else apply("neg", b))
    if op in ("add", "sub") and is_product_term(b):
        return intrinsic("multiply_add", b.args[0] if op == "add" else apply("neg", b.args[0]), b.args[1], a)
    return apply(op, a, b)


State: TypeAlias = tuple[Scalar, ...]


@dataclass(frozen=True)
class Combiner:
    """How partial results join: component by component, each under a row of `REDUCTIONS`.

    With `rebase`, the last component is relative to the others, as a sum of exponentials is to a maximum. The others
    are then joined first, and `rebase(part, joined)` restates a part's last component relative to the result.
    """

    reductions: tuple[str, ...]
    rebase: Callable[[State, State], Scalar] | None = None

    def join(self, first: State, second: State) -> State:
        ops = [REDUCTIONS[name].combine for name in self.reductions]
        joined = tuple(map(contracted, ops, first, second))
        if self.rebase is None:
            return joined
        return *joined[:-1], contracted(ops[-1], self.rebase(first, joined[:-1]), self.rebase(second, joined[:-1]))

    def identity(self, dtypes: Iterable[DataType]) -> State:
        pairs = zip(self.reductions, dtypes, strict=True)
        return tuple(constant(REDUCTIONS[name].identity(dtype), dtype) for name, dtype in pairs)


Rewrite: TypeAlias = Callable[[Scalar], Scalar]


@dataclass(frozen=True)
class Store:
    """Writes `value` to an address."""

    buffer: Buffer
    offset: Scalar
    value: Scalar

    @property
    def expressions(self) -> State:
        return self.offset, self.value

    def map(self, rewrite: Rewrite) -> Store:
        return Store(self.buffer, rewrite(self.offset), rewrite(self.value))


@dataclass(frozen=True)
class Define:
    """Keeps `value` for later stages to `read`."""

    buffer: Buffer
    value: Scalar

    @property
    def expressions(self) -> State:
        return (self.value,)

    def map(self, rewrite: Rewrite) -> Define:
        return Define(self.buffer, rewrite(self.value))


@dataclass(frozen=True)
class Accumulate:
    """Reduces `values` along the stage's reduced axes, for later stages to `read`."""

    buffers: tuple[Buffer, ...]
    values: State
    combiner: Combiner

    @property
    def expressions(self) -> State:
        return self.values

    def map(self, rewrite: Rewrite) -> Accumulate:
        return replace(self, values=tuple(map(rewrite, self.values)))


@dataclass(frozen=True)
class Prefix:
    """Joins each `value` to those before it along the stage's scanned axes, for later stages to `read`."""

    buffer: Buffer
    value: Scalar
    combiner: Combiner
    carry: Buffer
    """What precedes the first element, which an earlier stage defines. It is advanced past each chunk in turn."""

    @property
    def expressions(self) -> State:
        return self.value, read(self.carry)

    def map(self, rewrite: Rewrite) -> Prefix:
        return replace(self, value=rewrite(self.value))


@dataclass(frozen=True)
class Prefetch:
    """Starts to bring `count` elements into L2. What lies outside the buffer is skipped."""

    buffer: Buffer
    offset: Scalar
    count: int

    @property
    def expressions(self) -> State:
        return (self.offset,)

    def map(self, rewrite: Rewrite) -> Prefetch:
        return replace(self, offset=rewrite(self.offset))


Compute: TypeAlias = Store | Define | Accumulate | Prefix | Prefetch


def targets(compute: Compute) -> tuple[Buffer, ...]:
    if isinstance(compute, Prefetch):
        return ()
    return compute.buffers if isinstance(compute, Accumulate) else (compute.buffer,)


def expressions(computes: Iterable[Compute]) -> list[Scalar]:
    return [expression for compute in computes for expression in compute.expressions]


def is_random(roots: Iterable[Scalar]) -> bool:
    return any(x.op == "intrinsic" and x.attr.startswith(("uniform", "normal")) for x in walk(roots))


def buffers_in(roots: Iterable[Scalar]) -> list[Buffer]:
    """The buffers that these expressions read or load."""
    return list(dict.fromkeys(each.attr for each in walk(roots) if each.op in ("read", "load")))


@dataclass(frozen=True)
class Stage:
    nest: Nest
    computes: tuple[Compute, ...]
    reduced: frozenset[Axis] = frozenset()
    """The loop axes that its `Accumulate`s reduce."""
    position: int = 0
    """How many of its outer loops it shares with the stages that read it."""
    leader_only: bool = False
    """Whether only the first thread along each reduced thread axis needs the results."""
    kept_bytes: int = 96 << 10
    """The most that one of its buffers may hold."""
    keep_packed: bool = False
    """Whether readers should unpack its narrow values anew, which costs instructions and saves registers."""
    scanned: frozenset[Axis] = frozenset()
    """The loop axes that its `Prefix`es run along, the outer loops taking the longer steps. One may be threads."""


@dataclass(frozen=True)
class Schedule:
    """One kernel."""

    stages: Sequence[Stage]
    """Producers come before their readers."""
    summary: str
    min_blocks: int = 1
    """The blocks that must fit one multiprocessor, which caps the registers of a thread."""
    ragged: bool = False
    """Whether rows begin and end inside vectors, so that guarded code runs often."""
    grain: int = 1
    """On a CPU, the fewest blocks that are worth a thread."""
