"""Analyses how formulas access memory, for the schedulers' heuristics: contiguity, vector widths and alignment."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from fusion.ir.arithmetic import substitute
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import bounds, ceil_divide, is_multiple, stride_of
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index, symbol, variable
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.buffers import Buffer
from fusion.scheduler.schedule.intrinsics import can_trap
from fusion.scheduler.schedule.nest import Axis

NOMINAL_BATCH = 4096
"""The number of rows that batch-invariant kernels are tuned for."""


@dataclass(frozen=True)
class Access:
    """One load or store, whose offset is an expression of the domain's indices."""

    buffer: Buffer
    offset: Scalar
    writes: bool
    parts: int = 1
    """The number of adjacent loads that count as one element, such as the two parts of a complex number."""

    @property
    def itemsize(self) -> int:
        return self.buffer.dtype.itemsize * self.parts

    def stride(self, axis: Axis) -> Scalar:
        """The distance in elements between the addresses at indices 0 and 1 of `axis`."""
        return substitute(self.offset, {axis.index: ONE}) - substitute(self.offset, {axis.index: ZERO})

    def is_contiguous_along(self, axis: Axis) -> bool:
        return axis.extent is not ONE and self.stride(axis) is as_index(self.parts)

    def vector_start(self, axis: Axis, width: int) -> Scalar | None:
        """The address of a vector of `width` elements along `axis`, or None if they cannot be moved as one vector.

        It counts elements from a 16-byte boundary, so the vectors are aligned if it is a multiple of `width`.
        """
        if not self.buffer.takes_vectors:
            return None
        lane = variable("lane", width)
        offset = substitute(
            self.offset, {axis.index: variable("vector", ceil_divide(axis.extent, width)) * width + lane}
        )
        is_adjacent = stride_of(offset, lane) is as_index(self.parts)
        return (offset + self.buffer.misalignment) // self.parts - lane if is_adjacent else None


@functools.lru_cache(maxsize=1024)
def major_accesses(formulas: Formulas) -> tuple[Access, ...]:
    """The accesses that touch a new element at each point of the domain. Only they matter for bandwidth."""
    accesses = [Access(store.buffer, store.offset, writes=True) for store in formulas.stores]
    accesses += [Access(each.attr, each.args[0], writes=False) for each in formulas.loads]
    everywhere = formulas.rows.index.variables | formulas.columns.index.variables
    major = [
        access for access in accesses if access.offset.variables == everywhere and not _is_broadcast(access, formulas)
    ]
    return tuple(_paired(major, formulas) if formulas.row_reductions or formulas.scans else major) or tuple(accesses)


def _paired(accesses: list[Access], formulas: Formulas) -> list[Access]:
    """Makes one access of each two loads that read the even and the odd elements along an axis."""
    axes = [axis for axis in (formulas.rows, formulas.columns) if axis.extent is not ONE]
    partners = {
        x: partner
        for x in accesses
        if not x.writes and (partner := replace(x, offset=x.offset + 1)) in accesses
        if is_multiple(x.offset + x.buffer.misalignment, 2) and any(x.stride(axis) is as_index(2) for axis in axes)
    }
    return [replace(x, parts=2) if x in partners else x for x in accesses if x not in partners.values()]


def _is_broadcast(access: Access, formulas: Formulas) -> bool:
    """True if the access keeps returning to the same few elements, as that of a broadcast operand does."""
    span = bounds(access.buffer.size)[1]
    return 2 * span <= bounds(formulas.rows.extent * formulas.columns.extent)[0] or any(
        axis.extent is not ONE and access.stride(axis) is ZERO for axis in (formulas.rows, formulas.columns)
    )


def bytes_along(formulas: Formulas, axis: Axis) -> int:
    """The bytes that each point of the domain moves in accesses that are contiguous along `axis`."""
    return sum(access.itemsize for access in major_accesses(formulas) if access.is_contiguous_along(axis))


def loaded_bytes(formulas: Formulas) -> int:
    """The bytes that each point of the domain loads, and at least 1."""
    return max(sum(access.itemsize for access in major_accesses(formulas) if not access.writes), 1)


def stored_bytes(formulas: Formulas) -> int:
    """The bytes that each point of the domain stores."""
    return sum(access.itemsize for access in major_accesses(formulas) if access.writes)


@functools.lru_cache(maxsize=1024)
def vector_width(formulas: Formulas, axis: Axis) -> int:
    """The widest useful vector along `axis`, in elements. It fills 16 bytes of the widest type that is accessed."""
    for store in (each for each in formulas.stores if each.buffer.atomic):
        # Atomics that go one element at a time coalesce only if adjacent threads make adjacent ones.
        width = VECTOR_BYTES // store.buffer.dtype.itemsize
        start = Access(store.buffer, store.offset, writes=True).vector_start(axis, width)
        return width if start is not None and is_multiple(start, width) else 1
    along = [access for access in major_accesses(formulas) if access.is_contiguous_along(axis)]
    width = VECTOR_BYTES // max((access.itemsize for access in along), default=VECTOR_BYTES)
    while width > 1 and (
        width > bounds(axis.extent)[1] or all(access.vector_start(axis, width) is None for access in along)
    ):
        width //= 2
    return width


@functools.lru_cache(maxsize=1024)
def alignment_shift(formulas: Formulas, axis: Axis, width: int) -> Scalar:
    """How many elements before index 0 of `axis` the first vector must start, for all vectors to be aligned.

    If tensors are misaligned differently, a store decides: a misaligned load can be pieced together from aligned ones,
    but a store cannot.
    """
    if formulas.blockwise or (formulas.batch_invariant and (formulas.row_reductions or formulas.scans)):
        return ZERO
    for access in major_accesses(formulas):
        if width > 1 and axis.extent is not ONE and stride_of(access.offset, axis.index) is ONE:
            start = access.offset - axis.index + access.buffer.misalignment
            if not can_trap([start]):
                return ZERO if is_multiple(start, width) else start % width
    return ZERO


def aligned_width(formulas: Formulas, axis: Axis, width: int) -> int:
    """The widest vector, up to `width`, that is aligned without an `alignment_shift`."""
    return width if alignment_shift(formulas, axis, width) is ZERO else aligned_width(formulas, axis, width // 2)


def repeats_every(x: Scalar, axis: Axis, period: int) -> bool:
    """Whether `x` is the same at indices of `axis` that are a multiple of `period` apart."""
    repeat = variable("repeat", symbol("repeats", low=2))
    moved = substitute(x, {axis.index: repeat * period + variable("phase", period)}) if axis.extent is not ONE else x
    return repeat not in moved.variables


def size_class(axis: Axis, sizes: Evaluator) -> int:
    """The extent of `axis`. A run-time extent is rounded up to 2, 3, 4, 6, 8, 12, ..., so that sizes share kernels."""
    size: int = sizes(axis.extent)
    return size if axis.extent.is_constant else size_class_of(size)


def size_class_of(size: int) -> int:
    """The first of 2, 3, 4, 6, 8, 12, ... that is no less than `size`."""
    power = next_power_of_two(size)
    return power * 3 // 4 if size <= power * 3 // 4 else power


def row_count(formulas: Formulas, sizes: Evaluator) -> int:
    """The number of rows to tune for: the next power of two, or `NOMINAL_BATCH` if it must not affect results."""
    varies = formulas.batch_invariant and not formulas.rows.extent.is_constant
    return NOMINAL_BATCH if varies else next_power_of_two(sizes(formulas.rows.extent))


def shortfall(have: float, want: float) -> float:
    """How many times `have` must double to reach `want`. It is 0 if `have` is enough."""
    return max(math.log2(want / have), 0)


def next_power_of_two(number: int) -> int:
    return 1 << (max(number, 1) - 1).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
