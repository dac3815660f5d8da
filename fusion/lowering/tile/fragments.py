"""Matrices in registers, spread over the threads of a CTA as the tensor cores leave them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, TypeVar

from fusion.ir.dtypes import DataType
from fusion.ir.scalar import ZERO, Scalar
from fusion.scheduler.atoms import ACCUMULATOR, FragmentLayout, MmaAtom
from fusion.scheduler.device import WARP
from fusion.scheduler.schedule.buffers import Buffer, load


class Element(NamedTuple):
    """One of the elements that a thread holds of a CTA's tile. `FragmentLayout` has a picture."""

    m: Scalar = ZERO
    """The MMA tile, among those of the thread's warpgroup."""
    n: Scalar = ZERO
    """The block of columns. An accumulator's blocks are 8 columns wide."""
    i: Scalar = ZERO
    """The row, of the two that the thread has in each MMA tile."""
    j: Scalar = ZERO
    """The column, of the adjacent ones that the thread has in each block."""


ElementFunction: TypeAlias = Callable[[Element], Scalar]
Same = TypeVar("Same", bound="Fragment")


@dataclass(frozen=True)
class TiledMma:
    """How warps divide a CTA's tile: each warpgroup has `mma_tiles` consecutive MMA tiles, with all their columns."""

    atom: MmaAtom
    warpgroups: int
    mma_tiles: int
    warp: Scalar
    lane: Scalar

    @property
    def layout(self) -> FragmentLayout:
        return self.atom.accumulator

    def mma_row(self, m: Scalar) -> Scalar:
        """The row of the CTA's tile at which this warpgroup's MMA tile `m` starts."""
        return (self.warp // self.atom.warps % self.warpgroups * self.mma_tiles + m) * self.atom.m

    def warp_row(self, m: Scalar) -> Scalar:
        """The first of this warp's 16 rows in MMA tile `m`."""
        return self.mma_row(m) + self.warp % self.atom.warps * self.layout.rows

    def row(self, element: Element) -> Scalar:
        return self.warp_row(element.m) + self.layout.row(self.lane, element.i)

    def column(self, element: Element) -> Scalar:
        return self.layout.column(self.lane, element.n, element.j)


@dataclass(frozen=True)
class Fragment:
    """A window of a CTA's tile that is held in registers: `mma_tiles` MMA tiles by `columns` columns, from `first`.

    It is indexed by the tile's elements, and not by the window's, so `a[e]` and `b[e]` are always the same place.
    """

    buffer: Buffer
    mma: TiledMma
    layout: FragmentLayout
    mma_tiles: int
    columns: int
    m_stride: int
    """The number of registers from one MMA tile to the next."""
    offset: Scalar = ZERO
    """The register of the element `first`."""
    first: Element = Element()  # noqa: RUF009 - it is immutable

    @property
    def dtype(self) -> DataType:
        return self.buffer.dtype

    def __getitem__(self, element: Element) -> Scalar:
        return load(self.buffer, self.register(element))

    def register(self, element: Element) -> Scalar:
        in_mma_tile = self._in_mma_tile(element._replace(n=element.n - self.first.n))
        return self.offset + (element.m - self.first.m) * self.m_stride + in_mma_tile

    def window(self: Same, m: Scalar, column: Scalar = ZERO, columns: int | None = None) -> Same:
        """The part that lies in MMA tile `m`, and optionally in only `columns` of the columns, from `column`."""
        first = Element(m, column // self.layout.block_columns)
        return replace(self, mma_tiles=1, columns=columns or self.columns, offset=self.register(first), first=first)

    def columns_from(self: Same, column: Scalar, columns: int) -> Same:
        """Some of the window's columns, in all its MMA tiles. `column` counts from the window's first."""
        first = self.first._replace(n=self.first.n + column // self.layout.block_columns)
        return replace(self, columns=columns, offset=self.register(first), first=first)

    def moved_to(self: Same, first: Element) -> Same:
        """The same registers, standing for another window of the same shape."""
        return replace(self, first=first)

    def _in_mma_tile(self, element: Element) -> Scalar:
        return self.layout.register(element.n, element.i, element.j)

    def __str__(self) -> str:
        return f"{self.buffer}[{self.offset}]: {self.mma_tiles} MMA tiles x {self.columns}"


@dataclass(frozen=True)
class RowFragment(Fragment):
    """One value for each row of a tile, or for each block of a row, such as its maximum.

    Each of the lanes that share a row has its own register for it. All elements of a block index the same register,
    so the values broadcast along the row.
    """

    block_width: int | None = None
    """The number of columns that share a value. None stands for the whole row, however long."""

    def _in_mma_tile(self, element: Element) -> Scalar:
        block = element.n * self.layout.block_columns // self.block_width if self.block_width else ZERO
        return block * self.layout.rows_per_lane + element.i


@dataclass(frozen=True)
class BFragment:
    """One k-block of B in registers, for an MMA that cannot read shared memory. Each warp holds all of it.

    As in a shared tile, its rows lie along N. A lane has two words for each 8 rows, or four if they were widened
    from FP8, which makes two k-blocks of them.
    """

    buffer: Buffer
    rows: int
    columns: int

    @property
    def dtype(self) -> DataType:
        return self.buffer.dtype

    def register(self, row: Scalar, column: Scalar = ZERO) -> Scalar:
        """The first of the lane's elements of the 8 rows from `row`, in the k-block from `column`."""
        return (row * self.columns + column * ACCUMULATOR.block_columns) // WARP
