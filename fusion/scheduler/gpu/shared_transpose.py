"""Transposes a tile through shared memory, without bank conflicts."""

from __future__ import annotations

from collections.abc import Iterable

from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import Scalar, as_index
from fusion.scheduler.schedule.buffers import SHARED, Buffer, load
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.nest import Axis

BANK_BYTES = 4


def transpose_in_shared(
    values: Iterable[Scalar], side: int, written: tuple[Scalar, int], read: tuple[Scalar, int]
) -> tuple[tuple[Store, ...], dict[Scalar, Scalar]]:
    """Stores that write each value to a tile in shared memory, and for each value the load that reads it back.

    `written` and `read` each hold the tile index that adjacent threads run along, and the width of each thread's
    vector. Threads that read down a column must hit different banks. So each row is padded by one bank, or, if the
    writers' vectors must stay aligned, swizzled by a rotation of whole vectors.
    """
    (column, write_width), (row, read_width) = written, read
    stores = []
    for number, value in enumerate(values):
        if write_width > 1:
            pitch, place = side, (column + row // read_width * (VECTOR_BYTES // value.dtype.itemsize)) % side
        else:
            pitch, place = side + _one_bank(value), column
        tile = Buffer(f"transp{number}", value.dtype, SHARED, as_index(side * pitch))
        stores.append(Store(tile, row * pitch + place, value))
    return tuple(stores), {store.value: load(store.buffer, store.offset) for store in stores}


def transpose_shifted(
    values: Iterable[Scalar], axes: tuple[Axis, Axis], read_row: Scalar
) -> tuple[tuple[Store, ...], dict[Scalar, Scalar]]:
    """Like `transpose_in_shared`, for a tile with these rows and columns whose readers each start at another row.

    Rows are padded and never swizzled, so that a reader's addresses are still a constant distance apart.
    """
    rows, columns = axes
    stores, loads = [], {}
    for number, value in enumerate(values):
        pitch = columns.extent + _one_bank(value)
        tile = Buffer(f"transp{number}", value.dtype, SHARED, rows.extent * pitch)
        stores.append(Store(tile, rows.index * pitch + columns.index, value))
        loads[value] = load(tile, read_row * pitch + columns.index)
    return tuple(stores), loads


def _one_bank(value: Scalar) -> int:
    """The elements of padding that move each row of a tile on by one bank."""
    return max(BANK_BYTES // value.dtype.itemsize, 1)
