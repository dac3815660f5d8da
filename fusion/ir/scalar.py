"""Scalar expressions: one immutable, interned node type for constants, extents, indices and kernel arithmetic.

Equal expressions are one object, so `is` compares them and common subexpressions never arise.
"""

from __future__ import annotations

import functools
import weakref
import zlib
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from fusion._forks import fork_safe_lock
from fusion.ir.dtypes import DataType
from fusion.ir.ops import represent
from fusion.ir.values import Number, value_key


class Facts(NamedTuple):
    """A symbol's name, and what the simplifier may assume of its value."""

    name: str
    low: float = float("-inf")
    multiple_of: int = 1


class Scalar:
    """A node. Build one with the functions here, in `index` and in `arithmetic`, which simplify as they go.

    `op` is `const`, `symbol` (fixed for a launch), `variable` (a loop index below `args[0]`), `cast`, a row of the
    op table, one of the index forms (`sum`, `product`, `//`, `%`, `min`, `max`, `negative`), or an op that a later
    layer adds, such as a load. The arithmetic operators are those of indices.
    """

    __slots__ = ("__weakref__", "args", "attr", "bounds", "digest", "dtype", "op", "variables")

    op: str
    args: tuple[Scalar, ...]
    dtype: DataType
    attr: Any
    digest: int
    """Orders terms. It depends on structure alone, so every process prints the same source."""
    variables: frozenset[Scalar]
    bounds: tuple[float, float] | None

    @property
    def is_constant(self) -> bool:
        return self.op == "const"

    @property
    def value(self) -> Any:
        """The number in a constant."""
        assert self.op == "const", f"{self} is not a constant"
        return self.attr

    @property
    def name(self) -> str:
        """The name of a symbol or a variable."""
        return str(self.attr.name)

    def __add__(self, other: Scalar | int) -> Scalar:
        return index.add(self, as_index(other))

    def __sub__(self, other: Scalar | int) -> Scalar:
        return index.add(self, -as_index(other))

    def __rsub__(self, other: int) -> Scalar:
        return as_index(other) - self

    def __neg__(self) -> Scalar:
        return self * -1

    def __mul__(self, other: Scalar | int) -> Scalar:
        return index.multiply(self, as_index(other))

    def __floordiv__(self, other: Scalar | int) -> Scalar:
        return index.floor_divide(self, as_index(other))

    def __mod__(self, other: Scalar | int) -> Scalar:
        return index.modulo(self, as_index(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        from fusion.ir.printer import format_scalar

        return format_scalar(self)


_interned: weakref.WeakValueDictionary[Hashable, Scalar] = weakref.WeakValueDictionary()
_interning = fork_safe_lock()


def node(op: str, args: tuple[Scalar, ...], dtype: DataType, attr: Any = None) -> Scalar:
    """The one node with these parts, unsimplified. `attr` is hashable, and its `repr` is the same in any process."""
    key = (op, args, dtype, value_key(attr) if op == "const" else attr)
    if (known := _interned.get(key)) is not None:
        return known
    made = Scalar()
    made.op, made.args, made.dtype, made.attr, made.bounds = op, args, dtype, attr, None
    made.digest = hash((zlib.crc32(f"{op} {dtype.c_name} {attr!r}".encode()), *(arg.digest for arg in args)))
    made.variables = frozenset((made,)) if op == "variable" else frozenset().union(*(arg.variables for arg in args))
    with _interning:
        return _interned.setdefault(key, made)


def constant(value: Number, dtype: DataType) -> Scalar:
    return node("const", (), dtype, represent(value, dtype))


def as_index(value: Scalar | int) -> Scalar:
    return value if isinstance(value, Scalar) else _index_constant(int(value))


@functools.lru_cache(maxsize=1 << 12)
def _index_constant(value: int) -> Scalar:
    return node("const", (), DataType.Index, value)


def symbol(name: str, dtype: DataType = DataType.Index, *, low: float = float("-inf"), multiple_of: int = 1) -> Scalar:
    """A value that is known at launch."""
    return node("symbol", (), dtype, Facts(name, low, multiple_of))


@functools.lru_cache(maxsize=1 << 12)
def variable(name: str, extent: Scalar | int) -> Scalar:
    """An index that takes each value in `range(extent)`."""
    extent = as_index(extent)
    return ZERO if extent is ONE else node("variable", (extent,), DataType.Index, Facts(name, 0))


def walk(roots: Iterable[Scalar], leaves: Container[Scalar] = ()) -> Iterator[Scalar]:
    """Each node under `roots` once, arguments first. `leaves` are not entered, nor is a variable's extent."""
    seen: set[Scalar] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        current, expanded = stack.pop()
        if expanded:
            yield current
        elif current not in seen:
            seen.add(current)
            stack.append((current, True))
            if current.op != "variable" and current not in leaves:
                stack.extend((arg, False) for arg in reversed(current.args))


def find(op: str, roots: Iterable[Scalar]) -> list[Scalar]:
    """The nodes under `roots` that have this op."""
    return [each for each in walk(roots) if each.op == op]


def find_outermost(roots: Iterable[Scalar], wanted: Callable[[Scalar], bool]) -> list[Scalar]:
    """The `wanted` nodes under `roots`, without looking inside any of them: the largest wanted subexpressions."""
    found: dict[Scalar, None] = {}
    seen: set[Scalar] = set()
    stack = list(roots)[::-1]
    while stack:
        if (x := stack.pop()) not in seen and x.op != "variable":
            seen.add(x)
            if wanted(x):
                found[x] = None
            else:
                stack.extend(reversed(x.args))
    return list(found)


ZERO, ONE = as_index(0), as_index(1)
TRUE, FALSE = constant(True, DataType.Bool), constant(False, DataType.Bool)

import fusion.ir.index as index  # noqa: E402 - index arithmetic builds nodes, and nodes' operators call it
