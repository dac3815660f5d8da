"""Inlines an element of a tensor into one scalar expression. This is where data movement becomes index arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from typing import TypeAlias

from fusion.ir.arithmetic import all_of, apply, cast, in_range
from fusion.ir.dtypes import DataType
from fusion.ir.index import flatten, less, maximum, minimum, within
from fusion.ir.movement import VIEWS, Index, source_index, stretches
from fusion.ir.ops import OPS
from fusion.ir.ranges import is_always_position
from fusion.ir.scalar import FALSE, ONE, TRUE, ZERO, Scalar, constant, node, walk
from fusion.ir.tensor import (
    Assert,
    Broadcast,
    Cat,
    Copy,
    Full,
    Gather,
    Iota,
    Membership,
    Pad,
    Pointwise,
    Random,
    Search,
    Tensor,
)
from fusion.scheduler.schedule.intrinsics import (
    apply_with_fma,
    asserted,
    bounded,
    checked,
    fusible_product,
    intrinsic,
    is_fusible_product,
)

Element: TypeAlias = tuple[Tensor, Index, Scalar]
"""A tensor, an index into it, and the predicate under which that index is in range."""
Expansion: TypeAlias = Generator[Element, Scalar, Scalar]
"""A generator that yields each element that it needs, is sent its value, and returns its own."""

MAX_GROUP_BITS = 31
"""The number of probes in a binary search among groups whose count is known only at run time."""


class TooLarge(Exception):
    """Values are needed at so many different indices that recomputing them no longer pays."""


class Inliner:
    """Expands elements of tensors through their producers, and remembers each expansion.

    `leaf(x, index, guard)` gives the expression of an element that must not be expanded, such as a load, and None for
    any other. `scalar` maps a run-time scalar to the kernel's name for it. Beyond `budget` distinct elements, it raises
    `TooLarge`.
    """

    def __init__(
        self, leaf: Callable[[Tensor, Index, Scalar], Scalar | None], scalar: Callable[[Scalar], Scalar], budget: float
    ) -> None:
        self._leaf = leaf
        self._scalar = scalar
        self._budget = budget
        self._done: dict[Element, Scalar] = {}

    def element(self, x: Tensor, index: Index, guard: Scalar = TRUE) -> Scalar:
        return self._run((x, index, guard), self._expansion_of(x, index, guard))

    def definition(self, x: Tensor, index: Index, guard: Scalar) -> Scalar:
        """The element in terms of its operands, even if `leaf` knows it."""
        return self._run(None, self._expand(x, index, guard))

    def _run(self, root: Element | None, expansion: Expansion) -> Scalar:
        # A stack of generators stands in for recursion, as a chain of ops can be deeper than Python's stack.
        stack = [(root, expansion)]
        result: Scalar | None = None
        while stack:
            element, expansion = stack[-1]
            try:
                needed = next(expansion) if result is None else expansion.send(result)
            except StopIteration as finished:
                result = finished.value
                if stack.pop() and element is not None:
                    self._done[element] = finished.value
                continue
            if len(self._done) > self._budget:
                raise TooLarge
            if (result := self._done.get(needed)) is None:
                stack.append((needed, self._expansion_of(*needed)))
        assert result is not None
        return result

    def _expansion_of(self, x: Tensor, index: Index, guard: Scalar) -> Expansion:
        if guard is FALSE or ZERO in x.shape:
            return constant(0, x.dtype)
        return self._leaf(x, index, guard) or (yield from self._expand(x, index, guard))

    def _expand(self, x: Tensor, index: Index, guard: Scalar) -> Expansion:
        if isinstance(x, VIEWS):
            inner = source_index(x, index)
            # A broadcast value that is in range anyway need not vary with the test of a pad or a cat around it.
            repeats = guard is not TRUE and isinstance(x, Broadcast) and stretches(x)
            return (yield x.source, inner, TRUE if repeats and all(map(within, inner, x.source.shape)) else guard)
        match x:
            case Copy():
                return (yield x.source, index, guard)
            case Full():
                return self._scalar(x.scalars[0])
            case Iota():
                return cast(index[0], x.dtype)
            case Random():
                return (yield from self._expand_random(x, index))
            case Pointwise():
                args = []
                for operand in x.operands:
                    args.append((yield operand, index, guard) if isinstance(operand, Tensor) else self._scalar(operand))
                return asserted(args[1], args[0], guard, x.message) if isinstance(x, Assert) else _pointwise(x, args)
            case Pad():
                fill, *before = x.scalars
                inner = tuple(position - width for position, width in zip(index, before, strict=True))
                padded = (
                    dim for dim in range(x.rank) if before[dim] is not ZERO or x.shape[dim] is not x.source.shape[dim]
                )
                inside = all_of(in_range(inner[dim], x.source.shape[dim]) for dim in padded)
                return apply("where", inside, (yield x.source, inner, all_of((guard, inside))), self._scalar(fill))
            case Cat():
                return (yield from self._expand_cat(x, index, guard))
            case Membership():
                return (yield from self._expand_membership(x, index, guard))
            case Search():
                return (yield from self._expand_search(x, index, guard))
            case Gather():
                position = cast((yield x.tensors[1], index, guard), DataType.Int)
                if x.or_zero:
                    is_real = all_of((guard, apply("ge", position, constant(0, DataType.Int))))
                    value = yield x.source, replaced(index, x.dim, bounded(position, x.source.shape[x.dim])), is_real
                    return apply("where", is_real, value, constant(0, x.dtype))
                if x.in_range and is_always_position(x.tensors[1], x.source.shape[x.dim]):
                    return (yield x.source, replaced(index, x.dim, bounded(position, x.source.shape[x.dim])), guard)
                if x.in_range:  # The bounds tell how wide indices must be.
                    position = maximum(minimum(cast(position, DataType.Index), x.source.shape[x.dim] - 1), ZERO)
                    return (yield x.source, replaced(index, x.dim, position), guard)
                position = checked(position, x.source.shape[x.dim], guard)
                value = yield x.source, replaced(index, x.dim, position), guard
                # The source may be the same all along that dim, and a bad index is an error even so.
                return value if position in walk([value]) else intrinsic("first", value, position)
        raise AssertionError(f"{x} has no elementwise form")

    def _expand_random(self, x: Random, index: Index) -> Expansion:
        seed, offset = map(self._scalar, x.scalars)
        if x.draw:
            offset = apply("add", offset, constant(x.draw, offset.dtype))
        if x.tensors:
            words = yield x.source, (), TRUE
            offset = apply("add", offset, apply("bitwise_right_shift", words, constant(2, words.dtype)))
        if len(x.tensors) == 2:
            seed = apply("add", seed, (yield x.tensors[1], (), TRUE))
        # Dividing here lets index arithmetic show the compiler which elements of a vector share a counter.
        position = flatten(index, x.shape)
        function = f"{'normal' if x.normal else 'uniform'}<{x.dtype.c_name}>"
        return node("intrinsic", (seed, offset, position // x.lanes, position % x.lanes), x.dtype, function)

    def _expand_search(self, x: Search, index: Index, guard: Scalar) -> Expansion:
        """A binary search without branches, in which each probe halves the number of places that are left.

        The steps do not depend on the data, so the lanes of a vector search side by side. As in torch, NaN goes last.
        """
        boundaries, values = x.tensors
        value, position = (yield values, index, guard), ZERO
        for probe in range(x.probes):
            step = (boundaries.shape[-1] + 2**probe) // 2 ** (probe + 1)
            last = position + step - 1
            # A probe that the run-time length does not need has the step 0.
            last = last if step.is_constant else maximum(last, ZERO)
            boundary = yield boundaries, (*index[: boundaries.rank - 1], last), guard
            stays = apply("gt" if x.right else "ge", boundary, value)
            position = node("intrinsic", (stays, position, position + step), DataType.Index, "pick<index_t>")
        return cast(position, x.dtype)

    def _expand_membership(self, x: Membership, index: Index, guard: Scalar) -> Expansion:
        """The group that a row belongs to, or -1. A binary search finds the last group that starts at or before it."""
        (starts, ends), (groups,), row = x.tensors, x.source.shape, cast(index[-1], x.dtype)
        group = index[0] if x.rank == 2 else ZERO
        bits = 0 if x.rank == 2 else (groups.value - 1).bit_length() if groups.is_constant else MAX_GROUP_BITS
        for bit in reversed(range(bits)):
            probe = minimum(group + 2**bit, groups - 1)
            has_started = apply("le", cast((yield starts, (probe,), guard), x.dtype), row)
            group = checked(cast(apply("where", has_started, probe, group), x.dtype), groups, guard)
        start, end = cast((yield starts, (group,), guard), x.dtype), cast((yield ends, (group,), guard), x.dtype)
        is_inside = all_of((apply("le", start, row), apply("lt", row, end)))
        return apply("where", is_inside, cast(group, x.dtype), constant(-1, x.dtype))

    def _expand_cat(self, x: Cat, index: Index, guard: Scalar) -> Expansion:
        if x.dim == x.rank - 1 and [part.shape[-1] for part in x.tensors] == [ONE, ONE] and not index[-1].is_constant:
            # Neighbouring lanes take the two parts of a pair. With no guard, they share loads and common terms.
            first = yield x.tensors[0], (*index[:-1], ZERO), guard
            return apply("where", less(index[-1], ONE), first, (yield x.tensors[1], (*index[:-1], ZERO), guard))
        choices, start = [], ZERO
        for number, part in enumerate(x.tensors, 1):
            end = start + part.shape[x.dim]
            past_start = TRUE if start is ZERO else less(start - 1, index[x.dim])
            before_end = TRUE if number == len(x.tensors) else less(index[x.dim], end)
            inner = replaced(index, x.dim, index[x.dim] - start)
            choices.append((before_end, (yield part, inner, all_of((guard, past_start, before_end)))))
            start = end
        result = choices.pop()[1]
        for test, value in reversed(choices):
            result = apply("where", test, value, result)
        return result


def replaced(index: Index, dim: int, position: Scalar) -> Index:
    """`index`, with `position` as its entry for `dim`."""
    return (*index[:dim], position, *index[dim + 1 :])


def _pointwise(x: Pointwise, args: list[Scalar]) -> Scalar:
    if x.op == "cast":
        return cast(args[0], x.dtype)
    if x.op == "where":
        return apply("where", *args)
    if (shorter := _random_mask(x.op, args) or _plus_one(x, args)) is not None:
        return shorter
    if x.op in ("add", "sub") and any(map(is_fusible_product, args)):
        return apply_with_fma(x.op, *args)
    wide = (cast(arg, OPS[x.op].compute_type(arg.dtype)) for arg in args)
    return cast(apply(x.op, *wide, approximate=x.approximate), x.dtype)


def _random_mask(op: str, args: list[Scalar]) -> Scalar | None:
    """Compares a uniform random number with a loop-invariant bound on its raw bits, with no conversion to float."""
    function = {"lt": "uniform_below", "gt": "uniform_above"}.get(op)
    if function is None or args[0].op != "intrinsic" or args[0].attr != "uniform<float>" or args[1].variables:
        return None
    return node("intrinsic", (*args[0].args, args[1]), DataType.Bool, function)


def _plus_one(x: Pointwise, args: list[Scalar]) -> Scalar | None:
    """GELU's `erf(y) + 1` and `tanh(y) + 1`, in forms that take far fewer instructions and do not cancel."""
    activation = next((arg for arg in args if arg.op in ("erf", "tanh") and arg.attr == "approximate"), None)
    if x.op != "add" or not x.approximate or activation is None or constant(1, DataType.Float) not in args:
        return None
    return (
        intrinsic("fast_erf_plus_one", *activation.args) if activation.op == "erf" else _tanh_plus_one(*activation.args)
    )


def _tanh_plus_one(y: Scalar) -> Scalar:
    """`tanh(y) + 1`, computed as `2 / (1 + exp(-2 * y))`."""
    one, half, rate = constant(1, DataType.Float), constant(0.5, DataType.Float), -2 * math.log2(math.e)
    if is_fusible_product(y) and y.args[1].is_constant and 2**-64 < abs(y.args[1].value) < 2**64:
        y, rate = y.args[0], rate * y.args[1].value
    exponent = apply_with_fma("sub", fusible_product(y, constant(rate, y.dtype)), one)
    return intrinsic("rcp_approx", apply("add", intrinsic("exp2_approx", exponent), half))
