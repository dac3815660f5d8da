"""Describes a memory access as the tensor memory accelerator (TMA) sees it: a few strided dims, copied in boxes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusion.ir.arithmetic import Rewriter, apply, substitute
from fusion.ir.index import ceil_divide, is_multiple, less, stride_of
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index, find, variable, walk
from fusion.scheduler.schedule.buffers import Buffer
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.segment import Rejection

MAX_DIMS = 5
MAX_BOX_SIDE = 256
SWIZZLE_BYTES = 128
"""The length of a row in the widest swizzle mode. TMA does not swizzle longer rows."""
SWIZZLE_ALIGNMENT = 8 * SWIZZLE_BYTES
"""The period of the widest swizzle. In shared memory, a swizzled box starts at a multiple of it."""
LEAST_PAGE = 16


@dataclass(frozen=True)
class Dim:
    """A dim of a tensor map. It is one digit of an axis's index, and an axis has several if a reshape splits it."""

    axis: Axis
    unit: Scalar
    """The number of the axis's indices that one index of this dim spans."""
    extent: Scalar
    stride: Scalar

    @property
    def is_outermost(self) -> bool:
        """True if this is the most significant digit of its axis."""
        return self.unit * self.extent is self.axis.extent

    def digit(self, position: Scalar) -> Scalar:
        """The index along this dim of a position along its axis."""
        return position // self.unit if self.is_outermost else position // self.unit % self.extent


@dataclass(frozen=True)
class Pages:
    """The page table of a paged tensor, such as a KV cache. The view's outer axis is the position within a page."""

    axis: Axis
    """The axis over all the pages in memory."""
    size: int
    number: Scalar
    """The page that holds a row: a checked load from the table."""


class GatheredRows(NamedTuple):
    """The table that picks each row of a tile from a matrix. The view's outer axis is over the matrix's own rows."""

    axis: Axis
    """The axis over the table."""
    position: Scalar
    """The load from the table. A negative position stands for a row of zeros."""


@dataclass(frozen=True)
class TmaView:
    """A tensor in global memory, in a form that TMA can address.

    Boxes lie in the plane of two axes, of which `inner` is contiguous. The dims are those of `inner`, then those of
    `outer`, then those of the batch.
    """

    buffer: Buffer
    start: Scalar
    inner: Axis
    outer: Axis
    dims: tuple[Dim, ...]
    pages: Pages | None = None
    gathered: GatheredRows | None = None
    """If its rows are gathered one by one, threads copy them in TMA's place."""

    def tensor_map(self, inner: int, outer: int, *, rounds_to_tf32: bool = False) -> TensorMap | None:
        """The map for boxes of these sides that start at multiples of them, or None if one could straddle two dims."""
        remaining, box = {self.inner: inner, self.outer: outer}, []
        for dim in self.dims:
            side = remaining.get(dim.axis, 1)
            if not (dim.is_outermost or is_multiple(dim.extent, side)):
                if dim.axis is self.inner or not dim.extent.is_constant or side % dim.extent.value:
                    return None
                side = dim.extent.value
            remaining[dim.axis] = remaining.get(dim.axis, 1) // side
            box.append(side)
        return TensorMap(self, tuple(box), rounds_to_tf32) if max(box) <= MAX_BOX_SIDE else None


@dataclass(frozen=True)
class TensorMap:
    """A view and the shape of its boxes. The runtime encodes it as a `CUtensorMap`, and passes that to the kernel."""

    view: TmaView
    box: tuple[int, ...]
    rounds_to_tf32: bool = False
    is_swizzled: bool = True
    """Whether rows of 32, 64 or 128 bytes are swizzled in shared memory. Other rows never are."""

    @property
    def box_bytes(self) -> int:
        return math.prod(self.box) * self.view.buffer.dtype.itemsize

    def coordinates(self, origin: Mapping[Axis, Scalar], wraps: Axis | None = None) -> tuple[Scalar, ...]:
        """The coordinates of the box at `origin`. One that starts past the end of `wraps` moves to its start."""

        def coordinate(dim: Dim) -> Scalar:
            digit, may_wrap = dim.digit(origin[dim.axis]), dim.is_outermost and dim.axis is wraps
            return apply("where", less(digit, dim.extent), digit, ZERO) if may_wrap else digit

        return tuple(map(coordinate, self.view.dims))

    def __str__(self) -> str:
        return f"{self.view.buffer} in boxes of {' x '.join(map(str, self.box))}"


def view_of(buffer: Buffer, offset: Scalar, plane: tuple[Axis, Axis], *batch: Axis) -> TmaView | Rejection:
    """The view that accesses `buffer[offset]`. If either axis of the plane could be the inner one, the first is."""
    dims: dict[Axis, list[Dim]] = {}
    for axis in (*plane, *(each for each in batch if each.extent is not ONE)):
        if (found := _digits(offset, axis, axis.index, ONE)) is None:
            return Rejection("its elements are not evenly spaced")
        dims[axis] = [dim for dim in found if axis in plane or dim.stride is not ZERO]
    start = substitute(offset, {axis.index: ZERO for axis in dims if axis.extent is not ONE})
    vector = VECTOR_BYTES // buffer.dtype.itemsize
    if find("load", [offset]) or any(dim.stride is ZERO for axis in plane for dim in dims[axis]):
        return Rejection("it repeats or gathers elements")
    if not is_multiple(start + buffer.misalignment, vector):
        return Rejection(f"it does not start at a multiple of {VECTOR_BYTES} bytes")
    contiguous = [axis for axis in plane if axis.extent is ONE or dims[axis][0].stride is ONE]
    if not contiguous:
        return Rejection("neither its rows nor its columns are contiguous")
    for inner in contiguous:
        outer = plane[inner is plane[0]]
        ordered = _with_strides(
            [*dims[inner], *dims[outer], *(dim for each in batch for dim in dims.get(each, ()))], vector
        )
        if all(is_multiple(dim.stride, vector) for dim in ordered[1:]):
            fits = len(ordered) <= MAX_DIMS
            return TmaView(buffer, start, inner, outer, ordered) if fits else Rejection(f"it has over {MAX_DIMS} dims")
    return Rejection(f"its strides are not known to be multiples of {VECTOR_BYTES} bytes")


def window_start(axis: Axis) -> Axis:
    """The axis of a `sliding` view that says where along `axis` the window starts."""
    return Axis("window_start", axis.extent + 1)


def sliding(view: TmaView, axis: Axis) -> TmaView | Rejection:
    """The same view, in which positions along `axis` count from a start that each load gives.

    The start is a further dim with the stride of `axis`. TMA checks the bounds of each dim by itself, so it fills in
    zeros at negative positions, although the tensor has elements there. Nothing bounds the window's end.
    """
    if view.gathered and view.gathered.axis is axis:  # Threads compare each row with the window's bounds.
        return view
    own = [dim for dim in view.dims if dim.axis is axis]
    if view.inner is axis or len(own) != 1 or len(view.dims) == MAX_DIMS:
        return Rejection("TMA cannot address an operand from where its groups may start")
    start = window_start(axis)
    return replace(view, dims=(*view.dims, Dim(start, ONE, start.extent, own[0].stride)))


def flat_map(buffer: Buffer, length: int) -> TensorMap:
    """A one-dimensional map over a tensor's memory, whatever its strides, with boxes of `length` elements."""
    axis = Axis("element", buffer.size)
    return TensorMap(TmaView(buffer, ZERO, axis, axis, (Dim(axis, ONE, buffer.size, ONE),)), (length,))


def paged_view_of(buffer: Buffer, offset: Scalar, inner: Axis, outer: Axis, *batch: Axis) -> TmaView | Rejection:
    """Like `view_of`, for an offset that takes a page's number from a table, once for each page along `outer`."""
    slots, pages, in_page = _in_page(offset, outer)
    refusal = Rejection("it gathers, and not whole pages")
    if pages.size < LEAST_PAGE or inner.index.variables & pages.number.variables or not outer.index.variables:
        return refusal
    if in_page.variables - {inner.index, slots.index, pages.axis.index, *(each.index for each in batch)}:
        return refusal
    view = view_of(buffer, in_page, (inner, slots), *batch, pages.axis)
    if isinstance(view, Rejection):
        return view
    return replace(view, pages=pages) if view.inner is inner else refusal


def paged_vector_view(buffer: Buffer, offset: Scalar, axis: Axis) -> TmaView | None:
    """The view of a vector along `axis` that lies in pages. Each page is one of the view's rows."""
    if len(find("checked", [offset])) != 1:
        return None
    slots, pages, in_page = _in_page(offset, axis)
    if pages.size < LEAST_PAGE or in_page.variables - {slots.index, pages.axis.index}:
        return None
    view = view_of(buffer, in_page, (slots, pages.axis))
    return replace(view, pages=pages) if isinstance(view, TmaView) and view.inner is slots else None


def _in_page(offset: Scalar, axis: Axis) -> tuple[Axis, Pages, Scalar]:
    """The axis within a page, the page table, and the offset in terms of those two in place of `axis`."""
    (number,) = find("checked", [offset])
    size = granularity([number], axis, MAX_BOX_SIDE)
    slots, pages = Axis("slot", as_index(size)), Axis("page", number.args[1])
    in_page = substitute(offset, {number: pages.index})
    in_page = substitute(in_page, {axis.index: variable("table_entry", axis.extent) * size + slots.index})
    return slots, Pages(pages, size, number), in_page


def gathered_view_of(buffer: Buffer, offset: Scalar, plane: tuple[Axis, Axis]) -> TmaView | Rejection:
    """Like `view_of`, for an offset that takes a row's number from a table along either axis of the plane."""
    refusal = Rejection("it gathers, and not rows that are whole vectors of 16-bit elements")
    for position, (inner, axis) in itertools.product(find("bounded", [offset]), (plane, plane[::-1])):
        rows = Axis("source_row", position.args[1])
        in_source = substitute(offset, {position: rows.index})
        if position.variables != {axis.index} or in_source.variables - {inner.index, rows.index}:
            continue
        view = view_of(buffer, in_source, (inner, rows))
        is_matrix = isinstance(view, TmaView) and view.inner is inner and len(view.dims) == 2
        if is_matrix and buffer.dtype.itemsize == 2 and is_multiple(inner.extent * 2, VECTOR_BYTES):
            assert isinstance(view, TmaView)
            return replace(view, gathered=GatheredRows(axis, position.args[0]))
    return refusal


def granularity(values: Sequence[Scalar], axis: Axis, most: int) -> int:
    """The largest of `most`, its half and so on, such that `values` change only at multiples of it along `axis`."""
    while most > 1 and axis.index.variables:
        inside = variable("inside", most)
        split = Rewriter({axis.index: variable("outside", ceil_divide(axis.extent, most)) * most + inside})
        if not any(inside in split(x).variables for x in values):
            break
        most //= 2
    return most


def _with_strides(dims: Sequence[Dim], vector: int) -> tuple[Dim, ...]:
    """Gives each dim of one element a stride that TMA allows, as its own stride means nothing."""
    return tuple(
        Dim(dim.axis, dim.unit, ONE, as_index(vector if number else 1)) if dim.extent is ONE else dim
        for number, dim in enumerate(dims)
    )


def _digits(offset: Scalar, axis: Axis, index: Scalar, unit: Scalar) -> list[Dim] | None:
    """The dims that `index` runs through in `offset`, innermost first, or None if it has no fixed strides."""
    if index is ZERO:
        return [Dim(axis, unit, ONE, ONE)]
    extent, stride = index.args[0], stride_of(offset, index)
    if stride is not None:
        return None if stride.variables else [Dim(axis, unit, extent, stride)]
    divisors = (x.args[1] for x in walk([offset]) if x.op in ("//", "%") and x.args[0] is index)
    for divisor in (x for x in divisors if not x.variables and x is not extent and extent % x is ZERO):
        high, low = variable(f"{index.name}.high", extent // divisor), variable(f"{index.name}.low", divisor)
        split = substitute(offset, {index: high * divisor + low})
        inside, outside = _digits(split, axis, low, unit), _digits(split, axis, high, unit * divisor)
        if inside is not None and outside is not None:
            return inside + outside
    return None
