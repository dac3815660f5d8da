"""Tensor values: immutable nodes, one class for each kind of primitive.

Casts and broadcasts are explicit. All that a node depends on is in `operands` and `shape`; its other fields are plain
data. So a pass can rebuild any node with `dataclasses.replace`.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from fusion.ir import arithmetic, index
from fusion.ir.dtypes import DataType, Kind
from fusion.ir.ops import OPS
from fusion.ir.scalar import ONE, Scalar, as_index, constant

Shape: TypeAlias = tuple[Scalar, ...]
Operand: TypeAlias = "Tensor | Scalar"
OperandLike: TypeAlias = "Tensor | Scalar | float"


def _operator(
    op: str, on_bools: str | None = None, *, reflected: bool = False
) -> Callable[[Tensor, OperandLike], Tensor]:
    """The method for a binary operator, which is the row `op` of the op table, or `on_bools` for Bool tensors."""

    def method(x: Tensor, other: OperandLike) -> Tensor:
        if op == "div" and x.dtype.kind is not Kind.FLOAT:
            raise TypeError(f"`/` divides floats, but got {x}; cast it, or use trunc_div")
        name = on_bools if on_bools and x.dtype is DataType.Bool else op
        return elementwise(name, other, x) if reflected else elementwise(name, x, other)

    return method


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A node of a graph, and the value that it computes.

    The arithmetic, bitwise and ordering operators build elementwise nodes, by the rule of `elementwise`. `==` and
    hashing go by identity, because passes keep nodes in sets and dicts: use `functions.eq` to compare elements.
    """

    operands: tuple[Operand, ...]
    shape: Shape
    dtype: DataType

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Scalar:
        return index.product(self.shape)

    @functools.cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(operand for operand in self.operands if isinstance(operand, Tensor))

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return tuple(operand for operand in self.operands if isinstance(operand, Scalar))

    @property
    def source(self) -> Tensor:
        """The first tensor operand."""
        return self.tensors[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}<{self.dtype.name}{list(self.shape)}>"

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __pow__ = _operator("pow")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __and__ = _operator("bitwise_and", "logical_and")
    __or__ = _operator("bitwise_or", "logical_or")
    __xor__ = _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("bitwise_left_shift"), _operator("bitwise_right_shift")

    def __neg__(self) -> Tensor:
        return elementwise("neg", self)

    def __abs__(self) -> Tensor:
        return elementwise("abs", self)

    def __invert__(self) -> Tensor:
        return elementwise("logical_not" if self.dtype is DataType.Bool else "bitwise_not", self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float):
            raise TypeError(f"`==` compares nodes, not elements; use eq or ne to compare {self} with {other}")
        return self is other

    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self} has no truth value while a graph is built; use `where`, `&`, `|` or `is None`")


@dataclass(frozen=True, eq=False, repr=False)
class Input(Tensor):
    """An argument. As declared, each extent is a constant or a symbol of its own, and there are no operands.

    Once specialised, the operands are its strides.
    """

    order: tuple[int, ...]
    """The dims as they lie in memory, outermost first."""
    contiguity: tuple[bool | None, ...] = ()
    """The promise for each dim: True if it is dense over the next one in, None if its stride is 0 or its size 1."""
    on_host: bool = False
    """Declared as a 0-d CPU tensor that may stand beside device tensors."""
    misalignment: int = 0
    """The elements between the last 16-byte boundary and the first element."""
    scattered: bool = False
    """Declared as accessed an element at a time, so that what divides its extents and strides decides no code."""


@dataclass(frozen=True, eq=False, repr=False)
class Pointwise(Tensor):
    """A row of the op table, or `cast`. Operands are scalars and tensors of this shape."""

    op: str
    approximate: bool = False
    """Whether the op's approximate code will do. For `mul`, whether its user may skip its rounding, as an FMA does."""
    pinned: bool = False
    """Whether `approximate` is settled, so that the result has the same bits in any graph that it is part of."""


@dataclass(frozen=True, eq=False, repr=False)
class Assert(Pointwise):
    """A check on data. It passes a value on where a condition holds, and any other element is an error.

    The operands are `(condition, value, value)` and the op is `where`, so a pass that only moves or types values needs
    no case for it. An element is checked wherever it is computed, and so only if a result depends on it.
    """

    message: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Broadcast(Tensor):
    """Inserts dims, and stretches those whose extent is 1."""

    dims: tuple[int, ...]
    """Where each dim of the source is in the result, in rising order."""


@dataclass(frozen=True, eq=False, repr=False)
class Permute(Tensor):
    dims: tuple[int, ...]
    """The dim of the source that each dim of the result is."""


@dataclass(frozen=True, eq=False, repr=False)
class Reshape(Tensor):
    """The same elements in row-major order."""


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Tensor):
    """A box inside the source. The scalars are its start in each dim."""


@dataclass(frozen=True, eq=False, repr=False)
class Pad(Tensor):
    """The scalars are the fill value, then the padding before each dim, which crops if it is negative."""


@dataclass(frozen=True, eq=False, repr=False)
class Cat(Tensor):
    dim: int


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Tensor):
    """`torch.gather` of `(source, index)`."""

    dim: int
    in_range: bool = False
    """Whether its positions are known to be. A check is a branch, which makes each load wait for the one before."""


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Tensor):
    """`torch.scatter` of `(source, index, updates)`. The updates have the shape of the index."""

    dim: int
    adds: bool = False
    """Whether it is `torch.scatter_add`, which adds the updates to the source in no fixed order."""


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Tensor):
    """A row of `REDUCTIONS`. The reduced dims, in rising order, are gone from the result."""

    op: str
    dims: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Tensor):
    """A row of `REDUCTIONS`, over each element and those before it along `dim`."""

    op: str
    dim: int


@dataclass(frozen=True, eq=False, repr=False)
class Iota(Tensor):
    """0, 1, 2 and so on, in one dim."""


@dataclass(frozen=True, eq=False, repr=False)
class Full(Tensor):
    """Its one scalar, everywhere."""


@dataclass(frozen=True, eq=False, repr=False)
class Random(Tensor):
    """Float or Double, uniform in [0, 1) or standard normal. The scalars are a seed and an offset.

    Up to two 0-d tensors add to them: first an offset that counts words, as torch's does, four to one of ours, and
    then a seed.
    An element depends only on those and on its row-major position, so it is the same wherever it is recomputed.
    """

    normal: bool
    draw: int | None = None
    """Its number among the ops that share torch's generator, which adds to the offset."""

    @property
    def lanes(self) -> int:
        """How many elements share the 16 bytes of one Philox counter."""
        return 16 // self.dtype.itemsize


@dataclass(frozen=True, eq=False, repr=False)
class Copy(Tensor):
    """The same values. If it is stored, it has memory of its own."""

    order: tuple[int, ...] | None = None
    """The memory order that it must be stored in, outermost dim first."""
    boundary: bool = False
    """Whether it must be stored, and its users run in a later kernel."""


class GroupedBy(enum.Enum):
    """How a product is cut into `G` groups. A span runs from a start to an end, and is clamped to its dim."""

    ROW_IDS = enum.auto()
    """`[M, K]` times `[G, K, N]`. Each row names its group, or is zero if its number is negative."""
    M = enum.auto()
    """`[M, K]` or `[G, M, K]` times `[G, K, N]`. Each group has a span of rows, and rows that are in none are zero.

    Spans that share one matrix come in order, and do not overlap.
    """
    K = enum.auto()
    """`[M, K]` times `[K, N]` gives `[G, M, N]`. Each group sums over a span of K."""


@dataclass(frozen=True)
class Grouping:
    by: GroupedBy
    run: int = 1
    """A promise that this divides each start, and each end but that of the dim. With scales along K, a block must.

    With ids, it is that the rows of each such run have the group of the first, or none.
    """
    expected: int | None = None
    """A guess at the length of a span, which only steers tiling. By default, the groups share all evenly."""
    packed: bool = False
    """For spans of K: read row by row, `a` and the transposed `b` hold the groups' own matrices, one after another."""
    ragged: bool = False
    """For spans of K: `run` divides only the starts. What lies between an end and the next start is never read."""
    exhaustive: bool = False
    """For spans of rows: a promise that every row is in one."""


@dataclass(frozen=True, eq=False, repr=False)
class Matmul(Tensor):
    """`[..., M, K]` times `[..., K, N]`, summed in FP32 and not rounded. Float operands may be rounded to TF32.

    The operands are the two matrices, then any scales, then the bounds of any groups.
    """

    origin: int | None = None
    """The number of the `Call` that it stands for, if a library may still have that back."""
    block: int | None = None
    """If it has scales, the terms along K that share one. A block's sum is multiplied by its row's and its column's."""
    grouping: Grouping | None = None
    fast: bool = False
    """Whether FP8 products may be summed at the tensor cores' reduced precision all along K."""

    @property
    def matrices(self) -> tuple[Tensor, Tensor]:
        return self.tensors[0], self.tensors[1]

    @property
    def scales(self) -> tuple[Tensor, ...]:
        return self.tensors[2:4] if self.block else ()

    @property
    def bounds(self) -> tuple[Tensor, ...]:
        return self.tensors[2 + len(self.scales) :]


@dataclass(frozen=True, eq=False, repr=False)
class Membership(Tensor):
    """Of `(starts, ends)`, as in `GroupedBy.M`: the group that each row of `[M]` or `[G, M]` is in, or -1."""


@dataclass(frozen=True, eq=False, repr=False)
class Call(Tensor):
    """A row of `LIBRARY`."""

    op: str
    reason: str = ""
    """Why no kernel of ours runs it, once that has been decided."""


def with_extent(shape: Sequence[Scalar], dim: int, *extents: Scalar | int) -> Shape:
    """Returns `shape` with the extent of `dim` replaced by any number of `extents`."""
    return (*shape[:dim], *map(as_index, extents), *shape[dim + 1 :])


def elementwise(op: str, *operands: OperandLike) -> Pointwise:
    """Applies a row of the op table. This is the rule behind every operator, and every function in `functions.py`.

    - Shapes broadcast as in torch: the last dims are aligned, and an extent that is the constant 1 stretches.
    - Tensors are never promoted. They must have one type, apart from the Bool condition of `where`.
    - A number or a `Scalar` is cast to that type, but a float never becomes an integer.
    - `True` and `False` are refused, because they are what a stray `==` between two tensors gives.
    """
    if any(isinstance(x, bool) for x in operands):
        raise TypeError(f"{op} got a Python bool; use eq or ne to compare the elements of tensors")
    conditions = operands[:1] if op == "where" else ()
    values = operands[len(conditions) :]
    typed = [x.dtype for x in values if isinstance(x, Tensor)] or [x.dtype for x in values if isinstance(x, Scalar)]
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if not (typed and tensors):
        raise TypeError(f"{op} needs a tensor for its shape, and a tensor or a Scalar for its type, but got {operands}")
    dtype, shape = typed[0], _common_shape(tensors)
    fitted = (*(_fitted(x, DataType.Bool, shape) for x in conditions), *(_fitted(x, dtype, shape) for x in values))
    return Pointwise(fitted, shape, OPS[op].result_type(dtype), op)


def _common_shape(tensors: Sequence[Tensor]) -> Shape:
    rank = max(x.rank for x in tensors)
    aligned = ((ONE,) * (rank - x.rank) + x.shape for x in tensors)
    return tuple(next((extent for extent in extents if extent is not ONE), ONE) for extents in zip(*aligned))


def _fitted(x: OperandLike, dtype: DataType, shape: Shape) -> Operand:
    """An operand of `elementwise`, with the type and the shape that the op works on."""
    if isinstance(x, Tensor):
        if x.dtype is not dtype:
            raise TypeError(f"{x} must be cast to {dtype.name}, as tensors are not promoted")
        fits = x.rank == len(shape) and all((a is ONE) == (b is ONE) for a, b in zip(x.shape, shape))
        return x if fits else Broadcast((x,), shape, dtype, tuple(range(len(shape) - x.rank, len(shape))))
    is_float = x.dtype.kind is Kind.FLOAT if isinstance(x, Scalar) else isinstance(x, float)
    if is_float and dtype.kind is not Kind.FLOAT:
        raise TypeError(f"the float {x} would be truncated to {dtype.name}")
    return arithmetic.cast(x, dtype) if isinstance(x, Scalar) else constant(x, dtype)
