"""Kernel IR: a tree of statements over the same scalar expressions as everything else."""

from __future__ import annotations

import functools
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
    index: Scalar
    kind: ParallelType
    body: Block
    unroll: int = 1
    """The iterations in one pass, if it is serial."""


@dataclass(frozen=True)
class If:
    test: Scalar
    body: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class Declare:
    """A buffer in registers."""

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
    """The stage that it belongs to, until predicates have been added."""
    initializes: bool = False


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
    """Each state is an element and its carry."""
    stage: Stage


@dataclass(frozen=True)
class Move:
    """Moves `width` elements between registers and memory. Both sides are loads of the first element."""

    target: Scalar
    source: Scalar
    width: int
    aligned: bool = True
    clipped: bool = False
    """Whether the source may reach past the ends of its buffer. One that is not aligned always may."""


@dataclass(frozen=True)
class Effect:
    """A call of a prelude function that returns nothing, such as a barrier."""

    function: str
    arguments: tuple[Buffer | Scalar | TensorMap, ...] = ()
    stage: Stage | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Fetch:
    """Copies a box into shared memory. The target is a load of its first element."""

    target: Scalar
    tensor_map: TensorMap
    corner: Scalars
    multicast: bool
    stored_map: Scalar | None = None
    """A load of the first word of a map in global memory, which stands in for `tensor_map`."""
    is_shared: Scalar = TRUE
    """Unless the blocks that multicast do want the same operand, each makes the fetches `alone` instead."""
    alone: tuple[Fetch, ...] = ()


@dataclass(frozen=True)
class Pipeline:
    """A matmul's loop along K. Each step makes the fetches, and runs the body once they have come."""

    fetches: tuple[Fetch, ...]
    body: Block
    """Without a `RELEASE`, it only starts products, which go on into the next step."""
    start: Block = ()
    """Starts the first products of the next step. The body then waits for them, and has an `AWAIT_NEXT`."""
    loading: Block = ()
    """What a step takes from global memory, before it waits for its fetches."""
    reading: Block = ()
    """What else reads the step, while those products run."""
    copies: Block = ()
    """What a whole warp fetches for a step, a word at a time."""
    opening: Block = ()
    """What the thread that fetches does before the first step."""


@dataclass(frozen=True)
class Epilogue:
    """Makes a matmul's stores, for the part of the tile whose sums a thread holds."""


Statement: TypeAlias = For | If | Declare | Let | Assign | BlockReduce | BlockScan | Move | Effect | Pipeline | Epilogue
Block: TypeAlias = tuple[Statement, ...]

BARRIER = Effect("barrier")
AWAIT_NEXT = Effect("await_next")
"""Waits for the fetches of the next step, if there is one."""
RELEASE = Effect("release")
"""Says that a warp has read all that it needs of a step."""
CLUSTER_BARRIER = (Effect("cluster_arrive"), Effect("cluster_wait"))
WARP_OPS = ("warp_reduce", "warp_scan", "shuffle")
"""The scalar ops that all the lanes of a warp must reach together."""


@dataclass(frozen=True)
class Kernel:
    schedule: Schedule
    body: Block
    launch: Mapping[ParallelType, Scalar]
    """The index of each thread and block dimension that is wider than 1."""
    setup: Block = ()
    """What one thread must do before any other starts, until a pass puts that in the body."""
    workspaces: tuple[Buffer, ...] = ()
    """Global memory that it writes for its own use."""

    def extent(self, dimension: ParallelType) -> Scalar:
        return self.launch[dimension].args[0] if dimension in self.launch else ONE

    def rewritten(self, rule: Callable[[Statement], Iterable[Statement]]) -> Kernel:
        return replace(self, body=rewrite(self.body, rule))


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


def indexes_registers(loop: For) -> bool:
    """Whether the loop must be unrolled for its buffers to stay in registers."""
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
