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
from fusion.ir.combining import CombineFunction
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
    """An argument of a graph.

    As declared, each extent is a constant or a symbol of its own, and it has no operands. Specialisation adds its
    strides as operands.
    """

    order: tuple[int, ...]
    """The order of the dims in memory, outermost first."""
    contiguity: tuple[bool | None, ...] = ()
    """Per dim: True promises that it is contiguous with the next inner dim, None a stride of 0 or a size of 1."""
    on_host: bool = False
    """Whether it is a 0-d CPU tensor, which may be passed along with device tensors."""
    misalignment: int = 0
    """The offset of the first element from the 16-byte boundary before it, in elements."""
    scattered: bool = False
    """Whether it is accessed without vectors, so that no kernel is specialised on its extents' or strides' divisors."""
    donated: bool = False
    """Whether nothing else will read its memory, which a kernel may therefore take for a result."""
    steady: bool = False
    """Whether no kernel that may still be running writes its memory, so that it may be loaded before the wait."""


@dataclass(frozen=True, eq=False, repr=False)
class Pointwise(Tensor):
    """An elementwise op: a row of the op table, or `cast`. Its operands are scalars, and tensors of its own shape."""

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
    """The position in the result of each dim of the source, in rising order."""


@dataclass(frozen=True, eq=False, repr=False)
class Permute(Tensor):
    """Reorders dims."""

    dims: tuple[int, ...]
    """For each dim of the result, the dim of the source that it comes from."""


@dataclass(frozen=True, eq=False, repr=False)
class Reshape(Tensor):
    """Gives the same elements, in row-major order, another shape."""


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Tensor):
    """A box inside the source. Its scalar operands are the box's start in each dim."""


@dataclass(frozen=True, eq=False, repr=False)
class Pad(Tensor):
    """Surrounds the source with a fill value. Its scalar operands are that value, then the padding before each dim.

    Negative padding crops. The padding after each dim follows from the shape.
    """


@dataclass(frozen=True, eq=False, repr=False)
class Cat(Tensor):
    """Joins its operands along `dim`."""

    dim: int


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Tensor):
    """`torch.gather` of `(source, index)`."""

    dim: int
    in_range: bool = False
    """Whether the indices are known to be in range. That saves a check, whose branch would serialise the loads."""
    or_zero: bool = False
    """Whether a negative index gives zero. The others must be `in_range`."""


@dataclass(frozen=True, eq=False, repr=False)
class Search(Tensor):
    """`torch.searchsorted` of `(boundaries, values)`, which have one type. The result is Int.

    The boundaries rise along their last dim. They are one vector, or else their other dims are those of the values.
    """

    right: bool
    """Whether a value goes after the boundaries that it equals."""
    probes: int = 0
    """The number of steps in the binary search. Specialisation sets it."""


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Tensor):
    """`torch.scatter` of `(source, index, updates)`. The updates have the shape of the index."""

    dim: int
    op: str | None = None
    """The row of `REDUCTIONS` that combines updates with the source, in no fixed order. With None, they replace."""


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Tensor):
    """A reduction by a row of `REDUCTIONS`. `dims` are in rising order, and are removed from the result."""

    op: str
    dims: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class SegmentedReduce(Tensor):
    """Reduces spans of the first dim of the source by a row of `REDUCTIONS`, with one result for each span.

    The operands are `(source, starts, ends)`. The spans come in order, do not overlap, and are clamped to the dim.
    """

    op: str


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Tensor):
    """An inclusive scan along `dim`, by a row of `REDUCTIONS`."""

    op: str
    dim: int


@dataclass(frozen=True, eq=False, repr=False)
class TupleScan(Scan):
    """One component of an inclusive scan over tuples, which have an element of each operand. Its `op` is `tuple`.

    The components that one segment computes share one scan.
    """

    combiner: CombineFunction
    component: int

    @property
    def source(self) -> Tensor:
        """The operand that holds this component."""
        return self.tensors[self.component]


@dataclass(frozen=True, eq=False, repr=False)
class Iota(Tensor):
    """The vector 0, 1, 2 and so on."""


@dataclass(frozen=True, eq=False, repr=False)
class Full(Tensor):
    """A tensor that holds its one scalar operand in every element."""


@dataclass(frozen=True, eq=False, repr=False)
class Random(Tensor):
    """Philox random numbers. A Float or a Double is uniform in [0, 1) or standard normal, and an Int is 64 random bits.

    The scalar operands are a seed and an offset. Up to two 0-d tensors add to them, so that a CUDA graph can change
    them on the device: first an offset, then a seed. That offset counts 32-bit words as torch's does, which is four
    times ours.

    An element depends only on these and on its row-major position, so it is the same wherever it is recomputed.
    """

    normal: bool
    draw: int | None = None
    """If it draws from torch's generator, its number among the graph's draws. That number is added to the offset."""

    @property
    def lanes(self) -> int:
        """How many elements share the 16 bytes of one Philox counter."""
        return 16 // self.dtype.itemsize


@dataclass(frozen=True, eq=False, repr=False)
class Copy(Tensor):
    """The same values as the source. If a copy is stored, it has memory of its own."""

    order: tuple[int, ...] | None = None
    """The memory order that it must be stored in, outermost dim first."""
    boundary: bool = False
    """Whether it is a segment boundary: it must be stored, and its users run in a later kernel."""


class GroupedBy(enum.Enum):
    """How a grouped matmul is split into `G` groups. A span runs from a start to an end, and is clamped to its dim."""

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
    """The kind of a grouped matmul, and what its caller promises about the groups."""

    by: GroupedBy
    alignment: int = 1
    """A promise that every start is a multiple of this, and so is every end but the end of the dim.

    With groups along K and block scales, it must be a multiple of the block. With row ids, it promises that within
    each aligned block of this many rows, every row is in the first row's group or in none.
    """
    expected: int | None = None
    """A guess at the length of a span, which only steers tiling. By default, the groups are taken to be equal."""
    packed: bool = False
    """For groups along K: whether the memory of A and of Bᵀ holds each group's own row-major matrix in turn."""
    ragged: bool = False
    """For groups along K: whether only the starts are aligned. The gap after a group's end is then never read."""
    exhaustive: bool = False
    """For groups along M: a promise that every row is in a group."""

    def splits_k_tiles(self, tile_k: int) -> bool:
        """True if a group may start inside a k-tile of this length."""
        return self.by is GroupedBy.K and self.alignment % tile_k != 0


@dataclass(frozen=True, eq=False, repr=False)
class Matmul(Tensor):
    """`[..., M, K]` times `[..., K, N]`, accumulated in FP32 and not rounded. Float operands may be rounded to TF32.

    Operands in int8 are accumulated exactly, in Int32.

    The operands are the matrices A and B, then their scales if they have any, then the bounds of the groups if it is
    grouped. If both matrices are joined along K at the same places, it is a sum of products, which `terms` lists.
    """

    origin: int | None = None
    """If the dispatcher made it from an `ExternMatmul` and may still turn it back, the number of that node."""
    block: int | None = None
    """With scales, the length along K that one covers. Each block's sum is multiplied by a row and a column scale."""
    grouping: Grouping | None = None
    fast: bool = False
    """Whether FP8 may accumulate at the tensor cores' reduced precision over all of K, with no promotion."""
    dequantizes: bool = False
    """True if B is never stored: the kernel computes its elements from the inputs behind it, as it multiplies."""
    streams: bool = False
    """True if it has so few rows that a GEMV kernel runs it, which streams B past the whole of A."""

    @property
    def matrices(self) -> tuple[Tensor, Tensor]:
        return self.tensors[0], self.tensors[1]

    @property
    def terms(self) -> list[tuple[Tensor, Tensor]]:
        """The pairs of matrices whose products it adds up. A kernel loads each pair where it lies."""
        a, b = self.matrices
        if not (isinstance(a, Cat) and isinstance(b, Cat) and len(self.tensors) == 2 and a.dtype.itemsize == 2):
            return [(a, b)]
        is_along_k = (a.dim, b.dim) == (a.rank - 1, b.rank - 2)
        is_alike = [each.shape[-1] for each in a.tensors] == [each.shape[-2] for each in b.tensors]
        return list(zip(a.tensors, b.tensors, strict=True)) if is_along_k and is_alike else [(a, b)]

    @property
    def scales(self) -> tuple[Tensor, ...]:
        return self.tensors[2:4] if self.block else ()

    @property
    def bounds(self) -> tuple[Tensor, ...]:
        return self.tensors[2 + len(self.scales) :]


@dataclass(frozen=True, eq=False, repr=False)
class Membership(Tensor):
    """The group that each row of `[M]` or `[G, M]` is in, or -1.

    The operands are the `(starts, ends)` of `GroupedBy.M`.
    """


@dataclass(frozen=True, eq=False, repr=False)
class MultiResult(Tensor):
    """The base of the nodes that have several results, such as attention with its output and its log-sum-exp.

    Such a node is not a tensor itself. Its type is `Null`, and its only users are `ResultOf` nodes, which have the
    types and shapes of its results. Its own shape is that of its first result, so that sharding can name its dims.
    One segment computes all the results that are used.
    """


@dataclass(frozen=True, eq=False, repr=False)
class ResultOf(Tensor):
    """One result of its operand, which is a `MultiResult`. It takes no work of its own."""

    position: int
    order: tuple[int, ...] | None = None
    """The order of its dims in memory, outermost first, if that is not row-major."""


@dataclass(frozen=True, eq=False, repr=False)
class ExternCall(Tensor):
    """A call to ATen: a row of `extern.EXTERN_OPS`, which is passed the tensor operands and then the scalars."""

    op: str
    reason: str = "no kernel is generated for sorting"
    """Why no generated kernel runs it, for `explain`."""


@dataclass(frozen=True, eq=False, repr=False)
class ExternMatmul(ExternCall):
    """A matmul as ATen runs it, rounded to its operands' type, or in Int32 for `int_mm`. It may become a `Matmul`.

    Its `reason` is empty until the dispatcher has left it to ATen.
    """

    reason: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class ExternMultiCall(ExternCall, MultiResult):
    """A call to ATen that returns a tuple."""


def producer(x: Tensor) -> Tensor:
    """The node that does the work for `x`. That is `x` itself, unless it is one of several results."""
    return x.source if isinstance(x, ResultOf) else x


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
