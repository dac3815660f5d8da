"""The typed statements of a tile program. Each checks its operands, and says what it reads and writes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from fusion.ir.arithmetic import apply
from fusion.ir.dtypes import DataType
from fusion.ir.index import less
from fusion.ir.matmuls import accumulator_type
from fusion.ir.scalar import FALSE, TRUE, ZERO, Scalar
from fusion.lowering.simt.kernel import Block, TileStatement, loops
from fusion.lowering.tile.fragments import BFragment, Element, Fragment, RowFragment
from fusion.lowering.tile.multicast import ALONE, Multicast
from fusion.lowering.tile.shared_tiles import SharedTile
from fusion.scheduler.atoms import CopyAtom, MmaAtom
from fusion.scheduler.gemm.dequantization import FLOAT8S
from fusion.scheduler.schedule.buffers import Buffer, buffers_in
from fusion.scheduler.schedule.computes import Combiner
from fusion.scheduler.schedule.nest import ParallelType
from fusion.scheduler.tma import TensorMap


class TileError(TypeError):
    """A tile program has asked for something that its atoms cannot do."""


@dataclass(frozen=True)
class Box:
    """The part of a tensor in global memory that one TMA instruction copies."""

    tensor_map: TensorMap
    coordinates: tuple[Scalar, ...]
    stored_map: Scalar | None = None
    """The first word of a map that the kernel has written to global memory, if that is used instead of `tensor_map`."""

    @property
    def buffer(self) -> Buffer:
        return self.tensor_map.view.buffer

    def __str__(self) -> str:
        return f"{self.tensor_map} at ({', '.join(map(str, self.coordinates))})"


Operand: TypeAlias = Box | SharedTile | Fragment | Scalar
"""A side of a copy. A `Scalar` is a `load`, and stands for the address that it loads from."""


def buffer_of(operand: Operand) -> Buffer:
    buffer: Buffer = operand.attr if isinstance(operand, Scalar) else operand.buffer
    return buffer


@dataclass(frozen=True)
class Copy(TileStatement):
    """Starts one copy instruction or, for a fragment, as many as it takes."""

    atom: CopyAtom
    source: Operand
    target: Operand
    barrier: Scalar | None = None
    """The mbarrier that counts the bytes of a TMA load as they arrive."""
    multicast: Multicast = ALONE
    """The CTAs in the cluster that all receive this TMA load."""
    count: Scalar | None = None
    """The number of elements to read, if the atom copies a prefix of a vector."""

    def __post_init__(self) -> None:
        source, target = buffer_of(self.source), buffer_of(self.target)
        if (source.memory, target.memory) != (self.atom.source, self.atom.target):
            raise TileError(
                f"{self.atom.function} cannot copy from {source.memory.name} to {target.memory.name} memory"
            )
        for side in (self.source, self.target):
            if isinstance(side, Fragment) and (side.layout, side.offset, side.mma_tiles) != (self.atom.layout, ZERO, 1):
                raise TileError(
                    f"{self.atom.function} copies a whole fragment of one MMA tile, in the layout of its atom"
                )

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (buffer_of(self.source),)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (buffer_of(self.target),)

    @property
    def transaction_bytes(self) -> int:
        """The bytes that its barrier must expect. Each CTA that multicasts receives the others' boxes too."""
        return self.source.tensor_map.box_bytes * self.multicast.size if isinstance(self.source, Box) else 0


@dataclass(frozen=True)
class LoadOperand(TileStatement):
    """Loads one k-block of A or of B by `ldmatrix`. A warp takes its own rows of A, and all the rows of B."""

    source: SharedTile
    target: Fragment | BFragment
    lane: Scalar
    part: Scalar
    """The index of the loop over the instructions, which load 16 rows each."""

    def __post_init__(self) -> None:
        source, target = self.source, self.target
        is_widened = source.dtype in FLOAT8S and target.dtype is DataType.Half
        if source.columns != target.columns or not (source.dtype is target.dtype or is_widened):
            raise TileError(f"ldmatrix cannot load ({source}) into {target.buffer}")
        if source.swizzle_rows and source.dtype.itemsize != 2:
            raise TileError(f"ldmatrix cannot transpose ({source}), as its elements do not have 16 bits")

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (self.source.buffer,)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.target.buffer,)


@dataclass(frozen=True)
class Mma(TileStatement):
    """Starts `accumulator += a @ b.T`, as one instruction for each k-block and each of the warpgroup's MMA tiles.

    `a` has all the rows of the CTA's tile, and `b` has one row for each column of the accumulator.
    """

    atom: MmaAtom
    accumulator: Fragment
    a: SharedTile | Fragment
    b: SharedTile | BFragment
    accumulate: Scalar
    """Where this is false, the first k-block overwrites the accumulator."""
    k_block: Scalar
    m: Scalar
    n: Scalar = ZERO
    """The index of the loop over blocks of columns, if B is in registers and an instruction takes only one."""

    def __post_init__(self) -> None:
        atom, accumulator, a, b = self.atom, self.accumulator, self.a, self.b
        if a.buffer.memory is not atom.a_memory:
            raise TileError(f"{atom.function} cannot read A from {a.buffer.memory.name} memory")
        if (a.columns, accumulator.columns) != (b.columns, b.rows) or b.rows not in atom.n_sizes:
            raise TileError(f"{atom.function} cannot multiply ({a}) by ({b}) into ({accumulator})")
        if (accumulator.dtype, accumulator.layout) != (accumulator_type(a.dtype), atom.accumulator):
            raise TileError(f"{atom.function} accumulates in FP32, or int8 in int32, in the layout of its atom")
        if isinstance(a, Fragment) and a.layout != atom.a_layout(a.dtype):
            raise TileError(f"{atom.function} needs {a.dtype.name} A in another layout than that of {a.buffer}")
        for tile in (a, b):
            if not (isinstance(tile, SharedTile) and tile.swizzle_rows):
                continue
            if (row := tile.corner[0]).op == "const" and row.value % tile.swizzle_rows:
                raise TileError(f"{atom.function} reads ({tile}) only from a multiple of {tile.swizzle_rows} rows")

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return self.a.buffer, self.b.buffer, self.accumulator.buffer

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.accumulator.buffer,)


def accumulates_at(accumulate: Scalar, k_block: Scalar) -> Scalar:
    """Whether an MMA's instruction for this k-block adds to the accumulator. Only the first may overwrite it."""
    is_later = less(0, k_block)
    if accumulate is TRUE or is_later is FALSE:
        return accumulate
    return is_later if accumulate is FALSE else apply("logical_or", accumulate, is_later)


class ElementLoops(NamedTuple):
    """The unrolled loops over a thread's elements of a window, and the element that each iteration visits."""

    indices: tuple[Scalar, ...]
    element: Element
    vector: Scalar = ZERO
    """A further, innermost loop over adjacent columns, whose memory accesses become vector accesses."""

    def around(self, body: Block) -> Block:
        return loops(self.indices, self.vectorized(body))

    def vectorized(self, body: Block) -> Block:
        return loops([self.vector], body, ParallelType.vectorize)


@dataclass(frozen=True)
class Map(TileStatement):
    """Sets each element of some fragments to an expression of that element."""

    targets: tuple[Fragment, ...]
    values: tuple[Scalar, ...]
    over: ElementLoops

    def __post_init__(self) -> None:
        for target, value in zip(self.targets, self.values, strict=True):
            if value.dtype is not target.dtype:
                raise TileError(f"{target.buffer} holds {target.dtype.name}, and cannot take {value.dtype.name}")

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(buffers_in(self.values))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(each.buffer for each in self.targets)


@dataclass(frozen=True)
class ReduceRows(TileStatement):
    """Combines the values at a thread's own elements of each row into its own running totals for that row.

    It exchanges nothing between lanes, so totals can run on over many tiles before `Cta.all_reduce_rows` joins them.
    """

    totals: tuple[RowFragment, ...]
    combiners: tuple[Combiner, ...]
    values: tuple[Scalar, ...]
    over: ElementLoops
    producer: Map | None = None
    """A map that shares the loops. The values may read each element as soon as it has been set."""

    @property
    def reads(self) -> tuple[Buffer, ...]:
        own = *buffers_in(self.values), *(each.buffer for each in self.totals)
        return *own, *(self.producer.reads if self.producer else ())

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return *(each.buffer for each in self.totals), *(self.producer.writes if self.producer else ())
