"""Matrices in shared memory, in the swizzled layouts that TMA writes and that the tensor cores read."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusion.ir.dtypes import DataType
from fusion.ir.scalar import ZERO, Scalar, as_index
from fusion.scheduler.schedule.buffers import SHARED, Buffer
from fusion.scheduler.tma import SWIZZLE_ALIGNMENT, SWIZZLE_BYTES


@dataclass(frozen=True)
class SharedTile:
    """A matrix in shared memory. As an MMA's operand, its rows lie along M or N, and its columns along K.

    The columns come in blocks of at most 128 bytes, one block after the other. Within a block, a K-major tile lies row
    by row. An MN-major tile lies in atoms of `atom_rows` rows, each of them column by column. The hardware swizzles the
    addresses within an atom, so only the start of a TMA box or of an MMA's operand is ever computed here.
    """

    buffer: Buffer
    start: Scalar
    rows: int
    columns: int
    block_columns: int
    block_stride: int = 0
    """The elements from one block of columns to the next, or 0 if there is only one."""
    atom_rows: int = 0
    """The rows in a swizzle atom if the tile is MN-major, or 0 if it is K-major."""
    stage_stride: int = 0
    """The elements from one stage's tile to the next stage's."""
    corner: tuple[Scalar, Scalar] = (ZERO, ZERO)
    """The row and the column at which a window starts in the whole tile."""

    @property
    def dtype(self) -> DataType:
        return self.buffer.dtype

    @property
    def offset(self) -> Scalar:
        """The position of its first element in the buffer."""
        row, column = self.corner
        block, column = (
            (column // self.block_columns, column % self.block_columns) if self.block_stride else (ZERO, column)
        )
        return self.start + block * self.block_stride + row * self.block_columns + column * (self.atom_rows or 1)

    def __getitem__(self, stage: Scalar) -> SharedTile:
        """The tile that this stage of a pipeline holds."""
        return replace(self, start=self.start + stage * self.stage_stride, stage_stride=0)

    def window(
        self, row: Scalar | int = 0, column: Scalar | int = 0, *, rows: int | None = None, columns: int | None = None
    ) -> SharedTile:
        corner = self.corner[0] + row, self.corner[1] + column
        return replace(self, rows=rows or self.rows, columns=columns or self.columns, corner=corner)

    def __str__(self) -> str:
        return f"{self.buffer}[{self.offset}]: {self.rows} x {self.columns}{' MN-major' * bool(self.atom_rows)}"


class TileShape(NamedTuple):
    dtype: DataType
    rows: int
    columns: int
    atom_rows: int = 0


def allocate_stages(name: str, stages: int, *shapes: TileShape) -> list[SharedTile]:
    """Shared memory for a pipeline in which each stage holds one tile of each shape, side by side."""
    sizes = [shape.rows * shape.columns * shape.dtype.itemsize for shape in shapes]
    first = shapes[0].dtype
    memory = Buffer(name, first, SHARED, as_index(stages * sum(sizes) // first.itemsize), alignment=SWIZZLE_ALIGNMENT)
    tiles = []
    for (dtype, rows, columns, atom_rows), start in zip(shapes, itertools.accumulate(sizes, initial=0)):
        size = as_index(stages * sum(sizes) // dtype.itemsize)
        typed = replace(memory, name=f"{name}_{dtype.c_name}", dtype=dtype, size=size, overlays=memory)
        block_columns = min(columns, SWIZZLE_BYTES // dtype.itemsize)
        tile = SharedTile(
            memory if dtype is first else typed,
            as_index(start // dtype.itemsize),
            rows,
            columns,
            block_columns,
            block_stride=rows * block_columns * (columns > block_columns),
            atom_rows=atom_rows,
            stage_stride=sum(sizes) // dtype.itemsize,
        )
        tiles.append(tile)
    return tiles
