"""Kernel IR: a tree of statements over the same scalar expressions as everything else."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from fusion.ir.scalar import ONE, TRUE, ZERO, Scalar, find
from fusion.scheduler.schedule.buffers import LOCAL, Buffer, load
from fusion.scheduler.schedule.computes import Combiner, Scalars
from fusion.scheduler.schedule.nest import ParallelType
from fusion.scheduler.schedule.stages import Schedule, Stage
from fusion.scheduler.tma import TensorMap


@dataclass(frozen=True)
class For:
    """Runs `body` for each value of `index`, whose extent is the loop's bound."""

    index: Scalar
    kind: ParallelType
    body: Block
    unroll: int = 1
    """The factor by which a serial loop is unrolled."""
    stays_rolled: bool = False
    """True if a serial loop is unrolled no further than that, even where it indexes registers."""


@dataclass(frozen=True)
class If:
    test: Scalar
    body: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class Declare:
    """Brings a buffer in registers into scope, filled with zeros."""

    buffer: Buffer


@dataclass(frozen=True)
class Let:
    """Gives an index its value for the rest of the block. The value is within the index's extent."""

    index: Scalar
    value: Scalar


@dataclass(frozen=True)
class Assign:
    """Computes all the values, then writes each to its place, which is a `load` or, until indexing, a `read`."""

    places: Scalars
    values: Scalars
    stage: Stage | None = field(default=None, compare=False)
    """The stage of the schedule that it comes from. Passes need that until predicates have been added."""
    initializes: bool = False
    """True if it sets a reduction to its identity, which even a thread without data must do."""


@dataclass(frozen=True)
class BlockReduce:
    """Joins accumulators across the threads and blocks that a stage reduces over, at each point of `loops`."""

    accumulators: tuple[tuple[Combiner, Scalars], ...]
    loops: tuple[Scalar, ...]
    stage: Stage


@dataclass(frozen=True)
class BlockScan:
    """Turns the elements that a stage's threads have put in registers into running totals, and advances the carries."""

    scans: tuple[tuple[Combiner, Scalars], ...]
    """Each scan's combiner, with the registers of its element's components and then those of its carry's."""
    stage: Stage


@dataclass(frozen=True)
class Move:
    """Moves `width` elements between registers and memory. Both sides are loads of the first element."""

    target: Scalar
    source: Scalar
    width: int
    aligned: bool = True
    clipped: bool = False
    """True if the source may reach past the ends of its buffer, which is always so for an unaligned move."""


@dataclass(frozen=True)
class Effect:
    """A call of a prelude function that returns nothing, such as a barrier."""

    function: str
    arguments: tuple[Buffer | Scalar | TensorMap, ...] = ()
    reads: tuple[Buffer, ...] = field(default=(), kw_only=True)
    writes: tuple[Buffer, ...] = field(default=(), kw_only=True)
    """The buffers whose contents the function reads and writes. Only those in global memory must be listed."""
    stage: Stage | None = field(default=None, compare=False)


@dataclass(frozen=True)
class TileStatement(ABC):
    """A statement on whole tiles, as `lowering/tile` defines them. None is left when the general passes start."""

    @property
    @abstractmethod
    def reads(self) -> tuple[Buffer, ...]: ...

    @property
    @abstractmethod
    def writes(self) -> tuple[Buffer, ...]: ...


Statement: TypeAlias = For | If | Declare | Let | Assign | BlockReduce | BlockScan | Move | Effect | TileStatement
Block: TypeAlias = tuple[Statement, ...]

BARRIER = Effect("barrier")
WARP_OPS = ("warp_reduce", "warp_scan", "shuffle")
"""The scalar ops that all the lanes of a warp must reach together."""


@dataclass(frozen=True)
class Kernel:
    """The statements that each thread runs, and the indices by which a thread knows its place in the launch."""

    schedule: Schedule
    body: Block
    launch: Mapping[ParallelType, Scalar]
    """The index of each thread and block dimension that is wider than 1."""
    is_tile_program: bool = False
    """True if it was written over the tile layer, and so needs that layer's device functions."""

    def extent(self, dimension: ParallelType) -> Scalar:
        return self.launch[dimension].args[0] if dimension in self.launch else ONE

    def rewritten(self, rule: Callable[[Statement], Iterable[Statement]]) -> Kernel:
        return replace(self, body=rewrite(self.body, rule))

    def with_values(self, change: Callable[[Scalar], Scalar]) -> Kernel:
        """The kernel in which each assignment has `change` of each of its values."""
        return self.rewritten(
            lambda x: [replace(x, values=tuple(map(change, x.values))) if isinstance(x, Assign) else x]
        )


def rewrite(block: Block, rule: Callable[[Statement], Iterable[Statement]]) -> Block:
    """Replaces each statement by what `rule` gives for it, innermost first."""
    return tuple(new for statement in block for new in rule(with_blocks(statement, lambda inner: rewrite(inner, rule))))


def rewrite_in_loops(
    block: Block, rule: Callable[[Statement, tuple[Scalar, ...]], Iterable[Statement]], around: tuple[Scalar, ...] = ()
) -> Block:
    """Like `rewrite`, for a rule that needs the indices of the loops around each statement."""
    result: list[Statement] = []
    for statement in block:
        inside = (*around, statement.index) if isinstance(statement, For) else around
        result += rule(with_blocks(statement, functools.partial(rewrite_in_loops, rule=rule, around=inside)), around)
    return tuple(result)


def with_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    match statement:
        case For():
            return replace(statement, body=change(statement.body))
        case If():
            return If(statement.test, change(statement.body), change(statement.otherwise))
    return statement


def statements(block: Block) -> Iterator[Statement]:
    """Every statement under `block`, outermost first."""
    for statement in block:
        yield statement
        if isinstance(statement, For | If):
            yield from statements(statement.body)
        if isinstance(statement, If):
            yield from statements(statement.otherwise)


def scalars(block: Block) -> Iterator[Scalar]:
    """Every expression under `block`."""
    for statement in statements(block):
        match statement:
            case For():
                yield statement.index.args[0]
            case If():
                yield statement.test
            case Let():
                yield statement.value
            case Assign():
                yield from (*statement.places, *statement.values)
            case Move():
                yield from (
                    statement.target,
                    statement.source,
                    *([statement.source.attr.size] if statement.clipped else []),
                )
            case Effect():
                named = (x.view.buffer if isinstance(x, TensorMap) else x for x in statement.arguments)
                yield from (x if isinstance(x, Scalar) else load(x, ZERO) for x in named)


def leading_prefetches(kernel: Kernel) -> Block:
    """The prefetches at the top of a kernel that makes them while it waits for the previous kernel."""

    def only_prefetches(statement: Statement) -> bool:
        inside = statements((statement,))
        return all(isinstance(x, If) or (isinstance(x, Effect) and x.function == "prefetch") for x in inside)

    return tuple(itertools.takewhile(only_prefetches, kernel.body)) if kernel.schedule.prefetches_first else ()


def indexes_registers(loop: For) -> bool:
    """True if the loop's index selects a register, so that the loop must be unrolled."""
    accesses = find("load", scalars(loop.body))
    return any(x.attr.memory is LOCAL and loop.index in x.args[0].variables for x in accesses)


def loops(indices: Iterable[Scalar], body: Block, kind: ParallelType = ParallelType.unroll) -> Block:
    """`body` in a loop for each index that takes more than one value."""
    for index in reversed([index for index in indices if index.variables]):
        body = (For(index, kind, body),)
    return body


def let(index: Scalar, value: Scalar) -> Block:
    return (Let(index, value),) if index.variables else ()


def guarded(test: Scalar, body: Block) -> Block:
    return body if test is TRUE else () if test.is_constant else (If(test, body),)
