"""Scalar expressions: one immutable, interned node type for constants, extents, indices and kernel arithmetic.

Equal expressions are one object, so `is` compares them and common subexpressions never arise.
"""

from __future__ import annotations

import functools
import itertools
import weakref
import zlib
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from fusion._forks import fork_safe_lock
from fusion.ir.dtypes import DataType
from fusion.ir.ops import represent
from fusion.ir.values import Number, value_key

Operator: TypeAlias = "Callable[[Scalar, Scalar | int], Scalar]"


class Facts(NamedTuple):
    """A symbol's name, and what the simplifier may assume of its value."""

    name: str
    low: float = float("-inf")
    multiple_of: int = 1


class Scalar:
    """A node of a scalar expression. Build one with the functions here, in `index` and in `arithmetic`, which simplify.

    `op` is `const`, `symbol` (fixed for a launch), `variable` (a loop index below `args[0]`), `cast`, a row of the op
    table, one of the index forms (`sum`, `product`, `//`, `%`, `min`, `max`, `negative`), or an op that a later layer
    adds, such as a load.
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
    """The cached result of `index.bounds`."""

    # The operators do index arithmetic. `index.py` defines them, because its simplifier is built on this class.
    __add__: ClassVar[Operator]
    __radd__: ClassVar[Operator]
    __sub__: ClassVar[Operator]
    __rsub__: ClassVar[Operator]
    __mul__: ClassVar[Operator]
    __rmul__: ClassVar[Operator]
    __floordiv__: ClassVar[Operator]
    __mod__: ClassVar[Operator]

    def __neg__(self) -> Scalar:
        return self * -1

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

    def __repr__(self) -> str:
        return format_scalar(self)


_interned: weakref.WeakValueDictionary[Hashable, Scalar] = weakref.WeakValueDictionary()
_interning = fork_safe_lock()


def node(op: str, args: tuple[Scalar, ...], dtype: DataType, attr: Any = None) -> Scalar:
    """The interned node with these parts, not simplified. `attr` is hashable, with the same `repr` in any process."""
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
    """Yields each node under `roots` once, arguments first. It does not enter `leaves`, or a variable's extent."""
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

_COMPOUND = ("sum", "product", "//", "%", "negative", "all")
_LONGEST_PART = 200


def format_sum(x: Scalar, text: Callable[[Scalar], str]) -> str:
    """A `sum` node, its terms from the largest step to the smallest, with `text` printing each monomial."""
    ordered = sorted(
        zip(x.args, x.attr, strict=True),
        key=lambda term: (term[1] < 0, term[0] is ONE, term[0].op != "product", -abs(term[1])),
    )
    result = ""
    for monomial, factor in ordered:
        size = abs(factor)
        term = str(size) if monomial is ONE else text(monomial) if size == 1 else f"{text(monomial)} * {size}"
        result += f" {'-' if factor < 0 else '+'} {term}" if result else f"-{term}" if factor < 0 else term
    return result


def format_scalar(x: Scalar) -> str:
    """The text of an expression. Long parts get names, so that shared nodes cannot make it exponentially long."""
    texts = ScalarTexts([x], itertools.count(), longest=_LONGEST_PART)
    return texts[x] + (f" where {', '.join(texts.definitions)}" if texts.definitions else "")


class ScalarTexts(dict[Scalar, str]):
    """The text of each node under `roots`.

    A text longer than `longest` is replaced by a name, and added to `definitions`.
    """

    def __init__(self, roots: Sequence[Scalar], numbers: Iterator[int], longest: int) -> None:
        self.definitions: list[str] = []
        for x in walk(roots):
            self[x] = _format_node(x, self)
            if len(self[x]) > longest and x not in roots:
                name = f"%{next(numbers)}"
                self.definitions.append(f"{name} = {self[x]}")
                self[x] = name


def _format_node(x: Scalar, texts: Mapping[Scalar, str]) -> str:
    text = texts.__getitem__

    def operand(arg: Scalar) -> str:
        return f"({text(arg)})" if arg.op in _COMPOUND else text(arg)

    match x.op:
        case "const":
            return repr(x.value)
        case "symbol" | "variable":
            return x.name
        case "sum":
            return format_sum(x, lambda arg: text(arg) if arg.op == "product" else operand(arg))
        case "product" | "//" | "%" | "all":
            return f" { {'product': '*', 'all': 'and'}.get(x.op, x.op) } ".join(map(operand, x.args))
        case "negative":
            return f"{text(x.args[0])} < 0"
    name = x.dtype.name if x.op == "cast" else x.op if x.attr is None else f"{x.op}[{x.attr}]"
    return f"{name}({', '.join(map(text, x.args))})"
