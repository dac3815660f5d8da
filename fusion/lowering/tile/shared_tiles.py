"""Matrices in shared memory, in the swizzled layouts that TMA writes and that the tensor cores read."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusion.ir.arithmetic import apply
from fusion.ir.dtypes import DataType
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ZERO, Scalar, as_index
from fusion.scheduler.schedule.buffers import SHARED, Buffer
from fusion.scheduler.tma import SWIZZLE_ALIGNMENT, SWIZZLE_BYTES


@dataclass(frozen=True)
class SharedTile:
    """A matrix in shared memory. As an MMA's operand, its rows lie along M or N, and its columns along K.

    The columns come in panels of `swizzle_columns`, one panel after the other. Within a panel, a K-major tile lies row
    by row. An MN-major tile lies in groups of `swizzle_rows` rows, each of them column by column. TMA and `wgmma`
    swizzle the addresses themselves, and take an `offset`. Threads take the address of each vector from `vector_at`.
    """

    buffer: Buffer
    start: Scalar
    rows: int
    columns: int
    swizzle_columns: int
    panel_stride: int = 0
    """The elements from one panel of columns to the next, or 0 if there is only one."""
    swizzle_rows: int = 0
    """The rows that are contiguous in memory if the tile is MN-major, or 0 if it is K-major."""
    stage_stride: int = 0
    """The elements from one stage's tile to the next stage's."""
    corner: tuple[Scalar, Scalar] = (ZERO, ZERO)
    """The row and the column at which a window starts in the whole tile."""
    whole: tuple[int, int] | None = None
    """The rows and the columns of the whole tile, if this is a window."""

    @property
    def dtype(self) -> DataType:
        return self.buffer.dtype

    @property
    def offset(self) -> Scalar:
        """The position of its first element in the buffer."""
        row, column = self.corner
        panel, column = (
            (column // self.swizzle_columns, column % self.swizzle_columns) if self.panel_stride else (ZERO, column)
        )
        return self.start + panel * self.panel_stride + row * self.swizzle_columns + column * (self.swizzle_rows or 1)

    def vector_at(self, row: Scalar, column: Scalar) -> Scalar:
        """The swizzled position of the 16 bytes that start at this row and column of the window."""
        row, column, width = self.corner[0] + row, self.corner[1] + column, self.swizzle_rows or self.swizzle_columns
        start, vector = self.start, VECTOR_BYTES // self.dtype.itemsize
        if self.panel_stride:
            start, column = start + column // self.swizzle_columns * self.panel_stride, column % self.swizzle_columns
        if self.swizzle_rows:
            start, line, in_line = start + row // width * width * self.swizzle_columns, column, row % width
        else:
            line, in_line = row, column
        pattern = line // (SWIZZLE_BYTES // (width * self.dtype.itemsize)) % (width // vector)
        swizzled = in_line // vector if pattern is ZERO else apply("bitwise_xor", in_line // vector, pattern)
        return start + line * width + swizzled * vector

    @property
    def T(self) -> SharedTile:
        """The same memory seen transposed. The panels of a K-major tile are the groups of rows of an MN-major one."""
        rows, columns = self.whole or (self.rows, self.columns)
        flipped = replace(
            self, rows=self.columns, columns=self.rows, corner=self.corner[::-1], whole=self.whole and (columns, rows)
        )
        if not self.swizzle_rows:
            return replace(flipped, swizzle_rows=self.swizzle_columns, swizzle_columns=rows, panel_stride=0)
        has_groups = rows > self.swizzle_rows
        if has_groups and self.panel_stride:
            raise ValueError(f"({self}) has several panels and several groups of rows, so no layout is its transpose")
        panel_stride = columns * self.swizzle_rows * has_groups
        return replace(flipped, swizzle_rows=0, swizzle_columns=self.swizzle_rows, panel_stride=panel_stride)

    def __getitem__(self, stage: Scalar) -> SharedTile:
        """The tile that this stage of a pipeline holds."""
        return replace(self, start=self.start + stage * self.stage_stride, stage_stride=0)

    def window(
        self, row: Scalar | int = 0, column: Scalar | int = 0, *, rows: int | None = None, columns: int | None = None
    ) -> SharedTile:
        corner = self.corner[0] + row, self.corner[1] + column
        whole = self.whole or (self.rows, self.columns)
        return replace(self, rows=rows or self.rows, columns=columns or self.columns, corner=corner, whole=whole)

    def __str__(self) -> str:
        return f"{self.buffer}[{self.offset}]: {self.rows} x {self.columns}{' MN-major' * bool(self.swizzle_rows)}"


class TileShape(NamedTuple):
    dtype: DataType
    rows: int
    columns: int
    swizzle_rows: int = 0
    panel: int | None = None
    """The columns in each panel. By default, as many as fit the widest swizzle."""


def allocate_stages(name: str, stages: int, *shapes: TileShape, overlays: Buffer | None = None) -> list[SharedTile]:
    """Shared memory for a pipeline in which each stage holds one tile of each shape, side by side.

    With `overlays`, it takes the room of that buffer, and the program must keep their uses apart with barriers.
    """
    sizes = [shape.rows * shape.columns * shape.dtype.itemsize for shape in shapes]
    first = shapes[0].dtype
    memory = Buffer(name, first, SHARED, as_index(stages * sum(sizes) // first.itemsize), alignment=SWIZZLE_ALIGNMENT)
    if overlays:
        if stages * sum(sizes) > overlays.size.value * overlays.dtype.itemsize:
            raise ValueError(f"the {stages * sum(sizes)} bytes of {name} do not fit in {overlays}")
        memory = replace(memory, alignment=VECTOR_BYTES, overlays=overlays.overlays or overlays)
    tiles = []
    for (dtype, rows, columns, swizzle_rows, panel), start in zip(shapes, itertools.accumulate(sizes, initial=0)):
        size = as_index(stages * sum(sizes) // dtype.itemsize)
        typed = replace(
            memory, name=f"{name}_{dtype.c_name}", dtype=dtype, size=size, overlays=memory.overlays or memory
        )
        swizzle_columns = panel or min(columns, SWIZZLE_BYTES // dtype.itemsize)
        if columns % swizzle_columns:
            raise ValueError(f"the {columns} columns of {name} do not divide into panels of {swizzle_columns}")
        if panel and not swizzle_rows and panel * dtype.itemsize not in (32, 64, 128):
            raise ValueError(f"a panel of {name} must be 32, 64 or 128 bytes wide, not {panel * dtype.itemsize}")
        tile = SharedTile(
            memory if dtype is first else typed,
            as_index(start // dtype.itemsize),
            rows,
            columns,
            swizzle_columns,
            panel_stride=rows * swizzle_columns * (columns > swizzle_columns),
            swizzle_rows=swizzle_rows,
            stage_stride=sum(sizes) // dtype.itemsize,
        )
        tiles.append(tile)
    return tiles
