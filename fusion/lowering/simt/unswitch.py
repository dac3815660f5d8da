"""Loop unswitching: tests a whole unrolled or vectorised nest once, and runs a copy without predicates if it passes.

The original, with its predicates, becomes the `else` branch. In this file, `fallback` is true inside that branch.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from fusion.ir.arithmetic import all_of, conjuncts, in_range
from fusion.ir.index import extreme, negative, stride_of, terms
from fusion.ir.scalar import FALSE, ONE, TRUE, Scalar, find, walk
from fusion.lowering.simt.kernel import (
    WARP_OPS,
    Assign,
    Block,
    BlockReduce,
    Effect,
    For,
    If,
    Kernel,
    Statement,
    guarded,
    indexes_registers,
    rewrite,
    scalars,
    statements,
    with_blocks,
)
from fusion.scheduler.schedule.buffers import GLOBAL, LOCAL, load
from fusion.scheduler.schedule.nest import ParallelType


def unswitch(kernel: Kernel) -> Kernel:
    return replace(kernel, body=_visit(kernel.body, fallback=False))


def _visit(block: Block, *, fallback: bool) -> Block:
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, For) and not _synchronizes(statement):
            result += _hoist_invariants(statement, fallback=fallback)
        else:
            result.append(with_blocks(statement, lambda inner: _visit(inner, fallback=fallback)))
    return tuple(result)


def _synchronizes(loop: For) -> bool:
    """True if the loop has a barrier or a shuffle, so that threads must not diverge around it."""
    effects = (each for each in statements(loop.body) if isinstance(each, Effect | BlockReduce))
    waits = any(isinstance(each, BlockReduce) or each.function not in ("keep_packed", "prefetch") for each in effects)
    return waits or any(x.op in WARP_OPS for x in walk(scalars(loop.body)))


def _hoist_invariants(loop: For, *, fallback: bool) -> Block:
    """Hoists the predicates that cover the whole body and do not depend on the loop, and unswitches the rest."""
    inner = _indices(loop)
    invariant = [test for test in _common_tests(loop.body) if not test.variables & inner]
    return guarded(all_of(invariant), _unswitch(_without(loop, invariant), fallback=fallback))


def _unswitch(loop: For, *, fallback: bool) -> Block:
    """Tests each predicate at its worst iteration, and branches between an unpredicated and a predicated copy."""
    inner = _indices(loop)
    tests = dict.fromkeys(
        test for each in statements(loop.body) if isinstance(each, If) for test in conjuncts(each.test)
    )
    # Thread indices stay symbolic: each thread decides for itself.
    worst = {test: extreme(test.args[0], True, inner) for test in tests if test.op == "negative"}
    hoisted = {test: x for test, x in worst.items() if not x.variables & inner}
    passes = all_of(map(negative, merge_tests(hoisted.values())))
    # A vector in registers costs little more with its guards than without.
    wanted = (
        _touches_memory(loop)
        if loop.kind is ParallelType.vectorize
        else loop.kind is ParallelType.unswitch and not fallback
    )
    if hoisted and len(hoisted) == len(tests) and (loads := _vector_loads(loop)):
        return _load_whole(loop, loads, hoisted)
    if not (wanted and hoisted) or passes is FALSE:
        rolled = _rolled(loop) if fallback and tests else loop
        return (replace(rolled, body=_visit(loop.body, fallback=fallback)),)
    fast = _without(loop, hoisted)
    fast = replace(fast, body=_visit(fast.body, fallback=fallback))
    slow = replace(_rolled(loop), body=_visit(loop.body, fallback=True))
    return (If(passes, (fast,), (slow,)),) if conjuncts(passes) else (fast,)


def _vector_loads(loop: For) -> Assign | None:
    """The loop's statement, if it does nothing but load vectors from global memory into registers."""
    match loop:
        case For(lane, ParallelType.vectorize, [If(_, [Assign(places, values) as assign], ())]):
            direct = all(x.op == "load" and x.attr.memory is GLOBAL and x.args[1] is TRUE for x in values)
            if direct and all(stride_of(x.args[0], lane) is ONE and not find("load", x.args) for x in values):
                return assign if all(place.attr.memory is LOCAL for place in places) else None
    return None


def _load_whole(loop: For, loads: Assign, tests: Iterable[Scalar]) -> Block:
    """Loads a whole vector if any of its lanes is inside the row, clipped only to the bounds of the tensor.

    The lanes outside the row are harmless, as their readers have predicates of their own.
    """
    any_lane = (extreme(test.args[0], False, frozenset([loop.index])) for test in tests)
    clipped = tuple(load(x.attr, x.args[0], in_range(x.args[0], x.attr.size)) for x in loads.values)
    return guarded(
        all_of(map(negative, merge_tests(any_lane))), (replace(loop, body=(Assign(loads.places, clipped),)),)
    )


def merge_tests(differences: Iterable[Scalar]) -> list[Scalar]:
    """Of the tests `x < 0` whose `x` differ only by a constant, keeps the strictest. All other tests are kept."""
    tightest: dict[Scalar, int] = {}
    for x in differences:
        offset = terms(x).get((), 0)
        tightest[x - offset] = max(offset, tightest.get(x - offset, offset))
    return [x + offset for x, offset in tightest.items()]


def _indices(loop: For) -> frozenset[Scalar]:
    return frozenset(each.index for each in statements((loop,)) if isinstance(each, For))


def _common_tests(block: Block) -> list[Scalar]:
    """The predicates that cover the whole of a block, other than those that load."""
    if len(block) == 1 and isinstance(only := block[0], For):
        return _common_tests(only.body)
    if len(block) == 1 and isinstance(only := block[0], If) and not only.otherwise:
        return [test for test in conjuncts(only.test) if not find("load", [test])]
    return []


def _without(loop: For, known: Iterable[Scalar]) -> For:
    """The loop without the `known` predicates, for threads that are sure to pass them."""
    passed = set(known)

    def drop(statement: Statement) -> Iterator[Statement]:
        if isinstance(statement, If) and not statement.otherwise:
            yield from guarded(all_of(test for test in conjuncts(statement.test) if test not in passed), statement.body)
        else:
            yield statement

    return replace(loop, body=rewrite(loop.body, drop))


def _touches_memory(loop: For) -> bool:
    return any(x.attr.memory is not LOCAL for x in find("load", scalars(loop.body)))


def _rolled(loop: For) -> For:
    """The loop made serial, as its predicated copy runs rarely. One that indexes registers must stay unrolled."""
    return replace(loop, kind=ParallelType.unroll if indexes_registers(loop) else ParallelType.serial)
