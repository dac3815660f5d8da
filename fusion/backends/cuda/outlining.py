"""Chooses the math functions that a kernel calls out of line, as NVRTC is slow over many inlined copies."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fusion.backends.expressions import literal
from fusion.ir.dtypes import DataType, Kind
from fusion.ir.ops import CODE_SIZES, DIVISIONS, OPS
from fusion.ir.scalar import Scalar, walk
from fusion.lowering.simt.kernel import (
    Assign,
    Block,
    Effect,
    For,
    If,
    Kernel,
    Let,
    Move,
    Statement,
    scalars,
    statements,
)
from fusion.lowering.simt.unrolling import unroll_factor
from fusion.scheduler.schedule.buffers import Buffer, buffers_in

INLINE_BUDGET = 16384
"""The most instructions that a kernel's inlined math functions may take. NVRTC needs about 2 s for that many."""
CROWDED_INLINE_BUDGET = 6144
"""The budget of a tile program or a manual schedule, where many live registers make each branch slower to compile."""


class Function(NamedTuple):
    """An op on one type. Constant operands are part of it, so that a call folds them just as an inlined copy does."""

    op: str
    dtype: DataType
    constants: tuple[str | None, ...]
    """The literal of each operand that is a constant, and None for each that is a parameter."""

    @staticmethod
    def of(x: Scalar) -> Function | None:
        """The function that computes `x`, or None if the code of `x` is short."""
        if x.op not in CODE_SIZES or (x.attr and OPS[x.op].approximate):
            return None
        if x.op in DIVISIONS and x.dtype.kind is Kind.INTEGER and x.args[1].is_constant:
            return None  # It becomes a multiplication.
        function = Function(x.op, x.dtype, tuple(literal(arg) if arg.is_constant else None for arg in x.args))
        return function if function.size else None

    @property
    def size(self) -> int:
        sizes = CODE_SIZES[self.op]
        if self.dtype.kind is Kind.INTEGER:
            return sizes.integer
        return sizes.fp64 if self.dtype is DataType.Double else sizes.fp32

    def definition(self, name: str) -> str:
        operands = [constant or "ab"[position] for position, constant in enumerate(self.constants)]
        parameters = (f"{self.dtype.c_name} {x}" for x, constant in zip(operands, self.constants) if constant is None)
        body = OPS[self.op].code.format(*operands)
        return f"NOINLINE {self.dtype.c_name} {name}({', '.join(parameters)}) {{ return {body}; }}"


class _Use(NamedTuple):
    """An expression in one statement, its number of unrolled copies, and the tests of the branches around it."""

    x: Scalar
    function: Function
    copies: int = 1
    tests: tuple[Scalar, ...] = ()


def outlined_calls(kernel: Kernel, parts: int) -> dict[Scalar, Function]:
    """The expressions that become calls, in a kernel that is one of `parts` which are compiled together.

    Functions go out of line one by one, from the largest total size down, until the rest fits the budget.
    """
    uses, totals = list(_uses(kernel.body)), Counter[Function]()
    for use in uses:
        totals[use.function] += use.function.size * use.copies
    is_crowded = kernel.is_tile_program or kernel.schedule.is_manual
    budget = (CROWDED_INLINE_BUDGET if is_crowded else INLINE_BUDGET) // parts
    outlined, size = set(), totals.total()
    for function, total in totals.most_common():
        if size > budget and total > function.size:
            outlined.add(function)
            size -= total - function.size
    return {use.x: use.function for use in uses if use.function in outlined}


def ends_calls(statement: Statement) -> bool:
    """True if the rest of the statement's block must inline every function, as its warps have given up registers.

    If warps with different `setmaxnreg` counts call one function, ptxas drops `setmaxnreg`, or crashes.
    """
    return isinstance(statement, Effect) and statement.function.startswith("setmaxnreg_dec")


def _uses(block: Block) -> Iterator[_Use]:
    for each in itertools.takewhile(lambda statement: not ends_calls(statement), block):
        if isinstance(each, For):
            yield from _uses_in_loop(each)
        elif isinstance(each, If):
            yield from _uses_in([each.test])
            yield from (use._replace(tests=(*use.tests, each.test)) for use in _uses((*each.body, *each.otherwise)))
        else:
            yield from _uses_in(scalars((each,)))


def _uses_in(roots: Iterable[Scalar]) -> Iterator[_Use]:
    return (_Use(x, function) for x in walk(roots) if (function := Function.of(x)))


def _uses_in_loop(loop: For) -> Iterator[_Use]:
    """An expression that every iteration computes alike gets no further copies, as NVRTC hoists it."""
    if not (uses := list(_uses(loop.body))):
        return
    inside, factor = list(statements(loop.body)), unroll_factor(loop)
    indices = {loop.index, *(each.index for each in inside if isinstance(each, Let))}
    written = {buffer for each in inside for buffer in _written(each)}
    for use in uses:
        roots = (use.x, *use.tests)
        varies = any(indices & x.variables for x in roots) or not written.isdisjoint(buffers_in(roots))
        yield use._replace(copies=use.copies * factor) if varies else use


def _written(statement: Statement) -> Iterable[Buffer]:
    match statement:
        case Assign():
            return (place.attr for place in statement.places)
        case Move():
            return (statement.target.attr,)
        case Effect():
            return (each for each in statement.arguments if isinstance(each, Buffer))
    return ()
