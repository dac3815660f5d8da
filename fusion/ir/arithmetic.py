"""Builds and rewrites scalar expressions over the op table. Constants are folded as they are met."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping

from fusion.ir import index
from fusion.ir.dtypes import SMALL_INTEGERS, DataType, Kind
from fusion.ir.evaluate import divides_by_zero, evaluate_op
from fusion.ir.ops import DIVISIONS, OPS, highest, lowest
from fusion.ir.scalar import FALSE, ONE, TRUE, ZERO, Scalar, constant, node, walk

INDEX = DataType.Index

_ON_INDICES: dict[str, Callable[..., Scalar]] = {
    "add": index.add,
    "sub": lambda a, b: a - b,
    "mul": index.multiply,
    "neg": lambda a: -a,
    "minimum": index.minimum,
    "maximum": index.maximum,
    "lt": index.less,
    "gt": lambda a, b: index.less(b, a),
    "le": lambda a, b: index.less(a, b + 1),
    "ge": lambda a, b: index.less(b, a + 1),
}
_INDEX_FORMS: dict[str, Callable[..., Scalar]] = {
    "product": lambda *factors: index.product(factors),
    "//": index.floor_divide,
    "%": index.modulo,
    "min": index.minimum,
    "max": index.maximum,
    "negative": index.negative,
}


def apply(name: str, *args: Scalar, approximate: bool = False) -> Scalar:
    """Applies a row of the op table. The operands have one type, apart from the Bool condition of `where`."""
    operand_type = args[-1].dtype
    if operand_type is INDEX and (simpler := _on_indices(name, args)) is not None:
        return simpler
    if name == "where" and (args[0].is_constant or args[1] is args[2]):
        return args[2] if args[0] is FALSE else args[1]
    if name == "logical_and":
        return all_of(args)
    dtype = OPS[name].result_type(operand_type)
    if all(arg.is_constant for arg in args) and not divides_by_zero(name, args[-1].value, operand_type):
        return constant(evaluate_op(name, [arg.value for arg in args], operand_type), dtype)
    return node(name, args, dtype, "approximate" if approximate and OPS[name].approximate else None)


def _on_indices(name: str, args: tuple[Scalar, ...]) -> Scalar | None:
    """The op as index arithmetic, which simplifies further, or None if it has no such form."""
    if name in _ON_INDICES:
        return _ON_INDICES[name](*args)
    if name in DIVISIONS and min(index.bounds(args[0])[0], index.bounds(args[1] - 1)[0]) >= 0:
        return args[0] // args[1] if name == "div" else args[0] % args[1]
    if name in ("eq", "ne") and args[0] is args[1]:
        return constant(name == "eq", DataType.Bool)
    if name in ("eq", "ne") and TRUE in (index.less(*args), index.less(*reversed(args))):
        return constant(name == "ne", DataType.Bool)
    return None


def cast(x: Scalar, dtype: DataType) -> Scalar:
    if x.op == "cast" and is_exact_cast(x.args[0].dtype, x.dtype):
        x = x.args[0]
    if x.dtype is dtype:
        return x
    return constant(x.value, dtype) if x.is_constant and not _overflows(x, dtype) else node("cast", (x,), dtype)


def _overflows(x: Scalar, dtype: DataType) -> bool:
    """Whether a float constant is NaN or beyond an integer type. The device then decides the result of the cast."""
    if x.dtype.kind is not Kind.FLOAT or dtype.kind is not Kind.INTEGER:
        return False
    return not lowest(dtype).real - 1 < x.value < highest(dtype).real + 1


def is_exact_cast(source: DataType, target: DataType) -> bool:
    """Whether `target` holds every value of `source`, so that a cast through it changes nothing."""
    if source.kind is target.kind is Kind.FLOAT:
        return not target.is_narrow and target.itemsize >= source.itemsize
    if source in SMALL_INTEGERS:
        return target in (DataType.Int32, DataType.Int)
    return target is DataType.Int and source in (DataType.Int32, INDEX)


def conjuncts(test: Scalar) -> tuple[Scalar, ...]:
    """The tests that `test` is the conjunction of."""
    return () if test is TRUE else test.args if test.op == "all" else (test,)


def all_of(tests: Iterable[Scalar]) -> Scalar:
    """The conjunction of `tests`, flattened and without repeats."""
    parts = tuple(dict.fromkeys(part for test in tests for part in conjuncts(test)))
    if FALSE in parts:
        return FALSE
    return node("all", parts, DataType.Bool) if len(parts) > 1 else parts[0] if parts else TRUE


def in_range(position: Scalar, extent: Scalar) -> Scalar:
    """The test `0 <= position < extent`."""
    return all_of((index.less(-ONE, position), index.less(position, extent)))


def slice_bound(bound: Scalar, extent: Scalar) -> Scalar:
    """Normalises the start or the end of a slice as Python does: a negative one counts from the end, and both clamp."""
    return apply("where", index.negative(bound), index.maximum(bound + extent, ZERO), index.minimum(bound, extent))


def rebuild(original: Scalar, args: tuple[Scalar, ...]) -> Scalar:
    """The op of `original` applied to other arguments, and simplified again."""
    if args == original.args:
        return original
    if original.op == "sum":
        return index.add(*(arg * factor for arg, factor in zip(args, original.attr, strict=True)))
    if original.op in _INDEX_FORMS:
        return _INDEX_FORMS[original.op](*args)
    if original.op == "cast":
        return cast(args[0], original.dtype)
    if original.op == "all":
        return all_of(args)
    if original.op in OPS:
        return apply(original.op, *args, approximate=original.attr is not None)
    return node(original.op, args, original.dtype, original.attr)


class Rewriter:
    """Rewrites expressions from the leaves up, each node once however many expressions share it.

    `replacements` is looked up first, by the original node. `rule` then sees each other node after its arguments
    have been rewritten, and may return another.
    """

    def __init__(
        self, replacements: Mapping[Scalar, Scalar] | None = None, rule: Callable[[Scalar], Scalar | None] | None = None
    ) -> None:
        self._done = dict(replacements or {})
        self._rule = rule

    def __call__(self, root: Scalar) -> Scalar:
        done, stack = self._done, [root]
        while stack:
            current = stack[-1]
            if current in done:
                stack.pop()
                continue
            args = () if current.op == "variable" else current.args
            if waiting := [arg for arg in args if arg not in done]:
                stack.extend(waiting)
                continue
            result = rebuild(current, tuple(done[arg] for arg in args)) if args else current
            done[stack.pop()] = (self._rule(result) if self._rule else None) or result
        return done[root]


def substitute(root: Scalar, replacements: Mapping[Scalar, Scalar]) -> Scalar:
    return Rewriter(replacements)(root)


_SYMBOLS: weakref.WeakKeyDictionary[Scalar, tuple[Scalar, ...]] = weakref.WeakKeyDictionary()


def symbols(root: Scalar) -> tuple[Scalar, ...]:
    """The symbols in an expression. They are cached, as each size in a chain of slices contains all before it."""
    if root.op == "symbol":
        return (root,)
    if (found := _SYMBOLS.get(root)) is None:
        parts = ((x,) if x.op == "symbol" else _SYMBOLS.get(x, ()) for x in walk([root], _SYMBOLS))
        found = _SYMBOLS[root] = tuple(dict.fromkeys(each for part in parts for each in part))
    return found
