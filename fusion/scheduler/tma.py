"""Describes an access as the tensor memory accelerator (TMA) sees it: a few strided dims, moved a box at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fusion.ir.arithmetic import Rewriter, apply, substitute
from fusion.ir.index import ceil_divide, is_multiple, less, stride_of
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index, find, variable, walk
from fusion.scheduler.schedule.buffers import Buffer
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.segment import Rejection

MAX_DIMS = 5
MAX_BOX_SIDE = 256
ROW_BYTES = 128
"""The longest row of a box that is swizzled."""
LEAST_PAGE = 16


@dataclass(frozen=True)
class Dim:
    """One digit of an axis's index. An axis has several if a reshape cuts it."""

    axis: Axis
    unit: Scalar
    """How many indices of the axis one step along it passes."""
    extent: Scalar
    stride: Scalar

    @property
    def is_last(self) -> bool:
        return self.unit * self.extent is self.axis.extent


@dataclass(frozen=True)
class Pages:
    """Runs of an axis that lie wherever a table says. The view's outer axis is then the place in a page."""

    axis: Axis
    """That of all the pages in memory."""
    size: int
    number: Scalar


@dataclass(frozen=True)
class View:
    """Boxes lie in a plane of two axes. Its dims are those of the contiguous `inner`, of `outer`, and the rest."""

    buffer: Buffer
    start: Scalar
    inner: Axis
    outer: Axis
    dims: tuple[Dim, ...]
    pages: Pages | None = None

    def mapped(self, inner: int, outer: int, *, rounds_to_tf32: bool = False) -> TensorMap | None:
        """With boxes of these sides, which start at multiples of them. None if they would straddle a digit's end."""
        left, box = {self.inner: inner, self.outer: outer}, []
        for dim in self.dims:
            side = left.get(dim.axis, 1)
            if not (dim.is_last or is_multiple(dim.extent, side)):
                if dim.axis is self.inner or not dim.extent.is_constant or side % dim.extent.value:
                    return None
                side = dim.extent.value
            left[dim.axis] = left.get(dim.axis, 1) // side
            box.append(side)
        return TensorMap(self, tuple(box), rounds_to_tf32) if max(box) <= MAX_BOX_SIDE else None


@dataclass(frozen=True)
class TensorMap:
    view: View
    box: tuple[int, ...]
    rounds_to_tf32: bool = False

    @property
    def bytes(self) -> int:
        return math.prod(self.box) * self.view.buffer.dtype.itemsize

    def corner(self, origin: Mapping[Axis, Scalar], wraps: Axis | None = None) -> tuple[Scalar, ...]:
        """What lies beyond an axis lies outside the map. A box that starts beyond `wraps` goes to its start instead."""

        def coordinate(dim: Dim) -> Scalar:
            digit = origin[dim.axis] // dim.unit
            if not dim.is_last:
                return digit % dim.extent
            return apply("where", less(digit, dim.extent), digit, ZERO) if dim.axis is wraps else digit

        return tuple(map(coordinate, self.view.dims))


def view_of(buffer: Buffer, offset: Scalar, plane: tuple[Axis, Axis], batch: Axis) -> View | Rejection:
    """Where either axis of the plane could be the inner one, the first is."""
    dims: dict[Axis, list[Dim]] = {}
    for axis in (*plane, batch):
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
        ordered = _with_strides([*dims[inner], *dims[outer], *dims[batch]], vector)
        if all(is_multiple(dim.stride, vector) for dim in ordered[1:]):
            fits = len(ordered) <= MAX_DIMS
            return View(buffer, start, inner, outer, ordered) if fits else Rejection(f"it has over {MAX_DIMS} dims")
    return Rejection(f"its strides are not known to be multiples of {VECTOR_BYTES} bytes")


def flat_map(buffer: Buffer, length: int) -> TensorMap:
    """Boxes of consecutive elements, whatever the tensor's strides."""
    axis = Axis("element", buffer.size)
    return TensorMap(View(buffer, ZERO, axis, axis, (Dim(axis, ONE, buffer.size, ONE),)), (length,))


def paged_view_of(buffer: Buffer, offset: Scalar, inner: Axis, outer: Axis) -> View | Rejection:
    """For an offset with one position from a table, which holds for runs of `outer`."""
    (number,) = find("checked", [offset])
    size, refusal = granule_of([number], outer, MAX_BOX_SIDE), Rejection("it gathers, and not whole pages")
    slots, pages = Axis("slot", as_index(size)), Axis("page", number.args[1])
    in_page = substitute(offset, {number: pages.index})
    in_page = substitute(in_page, {outer.index: variable("run", outer.extent) * size + slots.index})
    if size < LEAST_PAGE or inner.index.variables & number.variables or not outer.index.variables:
        return refusal
    if in_page.variables - {inner.index, slots.index, pages.index}:
        return refusal
    view = view_of(buffer, in_page, (inner, slots), pages)
    if isinstance(view, Rejection):
        return view
    return replace(view, pages=Pages(pages, size, number)) if view.inner is inner else refusal


def granule_of(values: Sequence[Scalar], axis: Axis, most: int) -> int:
    """The longest run along the axis, of `most` or a half of that and so on, in which none of these changes."""
    while most > 1 and axis.index.variables:
        inside = variable("inside", most)
        cut = Rewriter({axis.index: variable("outside", ceil_divide(axis.extent, most)) * most + inside})
        if not any(inside in cut(x).variables for x in values):
            break
        most //= 2
    return most


def _with_strides(dims: Sequence[Dim], vector: int) -> tuple[Dim, ...]:
    """A dim of one element has no stride of its own, and takes one that is allowed."""
    return tuple(
        Dim(dim.axis, dim.unit, ONE, as_index(vector if number else 1)) if dim.extent is ONE else dim
        for number, dim in enumerate(dims)
    )


def _digits(offset: Scalar, axis: Axis, index: Scalar, unit: Scalar) -> list[Dim] | None:
    """The dims that `index` runs through, innermost first."""
    if index is ZERO:
        return [] if axis.name in ("batch", "page") else [Dim(axis, unit, ONE, ONE)]
    extent, stride = index.args[0], stride_of(offset, index)
    if stride is not None:
        return None if stride.variables else [Dim(axis, unit, extent, stride)]
    divisors = (x.args[1] for x in walk([offset]) if x.op in ("//", "%") and x.args[0] is index)
    for divisor in (x for x in divisors if not x.variables and x is not extent and extent % x is ZERO):
        high, low = variable(f"{index.name}.high", extent // divisor), variable(f"{index.name}.low", divisor)
        cut = substitute(offset, {index: high * divisor + low})
        inside, outside = _digits(cut, axis, low, unit), _digits(cut, axis, high, unit * divisor)
        if inside is not None and outside is not None:
            return inside + outside
    return None
