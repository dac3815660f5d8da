"""Finds the tensor map by which TMA does a stage's copy, or says why there is none.

The loops that are bound to `ParallelType.tma` must run through a box of the tensor in global memory, and shared memory
must hold that box as TMA lays it out: row by row, with or without its swizzle. Both are checked element by element, so
it does not matter which splits, merges and swizzles led there.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusion.ir.arithmetic import Rewriter, all_of, symbols
from fusion.ir.evaluate import compute
from fusion.ir.index import is_multiple, stride_of, within
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index, walk
from fusion.lowering.simt.indexing import positions
from fusion.lowering.simt.kernel import Kernel
from fusion.lowering.simt.predicates import range_tests
from fusion.scheduler.schedule.buffers import Buffer
from fusion.scheduler.schedule.nest import THREADS, Axis, Merge, Nest, ParallelType, ScheduleError, Split
from fusion.scheduler.tma import MAX_BOX_SIDE, MAX_DIMS, SWIZZLE_BYTES, Dim, TensorMap, TmaView

BOX_ALIGNMENT = 128
"""In shared memory, a box starts at a multiple of this many bytes."""
_ON_ARRAYS = {"//": operator.floordiv, "%": operator.mod, "bitwise_xor": operator.xor}


class Box(NamedTuple):
    """The operands of one TMA instruction."""

    tensor_map: TensorMap
    corner: tuple[Scalar, ...]
    """The coordinates of its first element in the tensor, innermost first."""
    start: Scalar
    """The offset of its first element in shared memory."""
    is_needed: Scalar
    """False for a box that lies wholly outside the stage's domain."""


def find_box(nest: Nest, in_global: Scalar, in_shared: Scalar, kernel: Kernel) -> Box:
    """The box of a copy between two loads. `in_global` is in terms of root axes, and `in_shared` in terms of loops."""
    strides = {root: stride_of(in_global.args[0], root.index) or ZERO for root in nest.roots if nest.covers(root)}
    finder = _BoxFinder(nest, in_global.attr, in_shared, kernel)
    coarse, fine = (_tensor_dims(nest, strides, splits=splits) for splits in (False, True))
    try:
        return finder.box(coarse)
    except ScheduleError:
        if fine == coarse:
            raise
    return finder.box(fine)


def _tensor_dims(nest: Nest, strides: dict[Axis, Scalar], *, splits: bool) -> dict[Axis, Scalar]:
    """The axes that can be the dims of the tensor map, with their strides.

    A merge of two dims with no gap between them makes one. With `splits`, a split that divides a dim makes two, if the
    box extends along both.
    """
    dims, in_box = dict(strides), set(nest.bound_to(ParallelType.tma))
    for transform in nest.transforms:
        match transform:
            case Merge(outer, inner, whole) if outer in dims and inner in dims:
                if ONE in (outer.extent, inner.extent) or dims[outer] is dims[inner] * inner.extent:
                    dims[whole] = dims[outer if inner.extent is ONE else inner]
                    del dims[outer], dims[inner]
            case Split(whole, outer, inner) if splits and whole in dims:
                is_exact = outer.extent * inner.extent is whole.extent
                if is_exact and all(nest.descendants(axis) & in_box for axis in (outer, inner)):
                    dims[outer], dims[inner] = dims[whole] * inner.extent, dims.pop(whole)
    return dims


@dataclass(frozen=True, eq=False)
class _Side:
    """How a box extends along one dim of the tensor map."""

    axis: Axis
    stride: Scalar
    corner: Scalar
    steps: np.ndarray
    """For each element of the box, its distance from the corner along this dim."""

    @property
    def length(self) -> int:
        return int(self.steps.max()) + 1


class _BoxFinder:
    def __init__(self, nest: Nest, tensor: Buffer, in_shared: Scalar, kernel: Kernel) -> None:
        self.nest, self.tensor, self.tile, self.kernel = nest, tensor, in_shared.attr, kernel
        self.itemsize, self.at = tensor.dtype.itemsize, positions(nest, kernel.launch)
        axes = [axis for axis in nest.bound_to(ParallelType.tma) if axis.extent is not ONE]
        self.count = math.prod(axis.extent.value for axis in axes)
        if self.count * self.itemsize > 1 << 20:
            raise self._refusal(f"a box of {self.count} elements does not fit shared memory")
        grid = np.indices([axis.extent.value for axis in axes]).reshape(len(axes), self.count)
        self.elements = {axis.index: along for axis, along in zip(axes, grid, strict=True)}
        """The index of each element of the box in each loop that is bound to TMA."""
        self.at_corner = Rewriter(dict.fromkeys(self.elements, ZERO))
        self.start, self.places = self._from_corner(in_shared.args[0], "its boxes lie differently in shared memory")

    def box(self, dims: dict[Axis, Scalar]) -> Box:
        """The box in a tensor map with these dims and strides."""
        reason = "the axes that are bound to it do not make a box. It can merge only dims with no gap between them"
        sides = [_Side(axis, stride, *self._from_corner(self.at[axis], reason)) for axis, stride in dims.items()]
        if math.prod(side.length for side in sides) != self.count:
            raise self._refusal("the axes that are bound to it skip elements, so they do not make a box")
        sides = sorted((side for side in sides if side.length > 1 or side.axis.extent is not ONE), key=self._pitch)
        lengths = tuple(side.length for side in sides)
        view = self._view(sides)
        tensor_map = TensorMap(view, lengths, is_swizzled=self._is_swizzled(sides))
        return Box(tensor_map, tuple(side.corner for side in sides), self.start, self._is_needed(dims))

    def _from_corner(self, position: Scalar, reason: str) -> tuple[Scalar, np.ndarray]:
        """A position at the box's first element, and how far from that each element is, which is so in every box."""
        corner = self.at_corner(position)
        step = position - corner
        if step.variables - self.elements.keys() or symbols(step):
            raise self._refusal(reason)
        values: dict[Scalar, Any] = dict(self.elements)
        for x in walk([step]):
            if x not in values:
                args = [values[arg] for arg in x.args]
                values[x] = _ON_ARRAYS[x.op](*args) if x.op in _ON_ARRAYS else compute(x, args)
        return corner, np.broadcast_to(values[step], self.count)

    def _pitch(self, side: _Side) -> float:
        """Orders the dims as they lie in shared memory. Those along which the box has one element come last."""
        return self.places[side.steps == 1].min() if side.length > 1 else math.inf

    def _view(self, sides: Sequence[_Side]) -> TmaView:
        """The tensor as TMA addresses it. Raises if the hardware does not allow its strides, or the box's sides."""
        vector = VECTOR_BYTES // self.itemsize
        if not sides or sides[0].length % vector or not is_multiple(sides[0].corner, vector):
            raise self._refusal(f"each row of a box must be a multiple of {VECTOR_BYTES} bytes")
        if (longest := max(side.length for side in sides)) > MAX_BOX_SIDE:
            raise self._refusal(f"a side of its box has {longest} elements, but at most {MAX_BOX_SIDE} are allowed")
        if len(sides) > MAX_DIMS:
            raise self._refusal(f"it has {len(sides)} dims, but at most {MAX_DIMS} are allowed: merge some")
        # The stride of a dim with one element means nothing.
        first, *others = (
            Dim(side.axis, ONE, side.axis.extent, side.stride if side.axis.extent is not ONE else as_index(usual))
            for side, usual in zip(sides, (1, *[vector] * MAX_DIMS))
        )
        if first.stride is not ONE:
            raise self._refusal("the innermost axis of its box in shared memory is not contiguous in global memory")
        if self.tensor.misalignment:
            raise self._refusal(f"its address is not a multiple of {VECTOR_BYTES} bytes")
        if not all(dim.stride is not ZERO and is_multiple(dim.stride, vector) for dim in others):
            raise self._refusal(f"its strides are not positive multiples of {VECTOR_BYTES} bytes")
        return TmaView(self.tensor, ZERO, first.axis, (others or [first])[0].axis, (first, *others))

    def _is_swizzled(self, sides: Sequence[_Side]) -> bool:
        """Whether shared memory holds the box with TMA's swizzle. Raises unless it is so, or plainly row by row."""
        pitches = np.cumprod([self.itemsize, *(side.length for side in sides)])
        plain, row = np.sum([side.steps * pitch for side, pitch in zip(sides, pitches)], axis=0), int(pitches[1])
        is_swizzled = not np.array_equal(self.places * self.itemsize, plain)
        swizzled = plain ^ (plain >> 3 & (row - VECTOR_BYTES))
        if is_swizzled and not (row in (32, 64, 128) and np.array_equal(self.places * self.itemsize, swizzled)):
            raise self._refusal(
                "shared memory must hold each box row by row with no gaps. The only swizzle that it can apply is of "
                f"the {VECTOR_BYTES}-byte pieces in rows of 32, 64 or 128 bytes, by the number of the "
                f"{SWIZZLE_BYTES}-byte line. Reorder the cache's loops, or call set_allocation_domain on it"
            )
        alignment = 8 * row if is_swizzled else BOX_ALIGNMENT
        if not is_multiple(self.start * self.itemsize, alignment):
            raise self._refusal(f"each of its boxes must start at a multiple of {alignment} bytes in shared memory")
        # Only the threads within the stage's own axes have boxes.
        issuers = Rewriter({self.at[x]: x.index for x in self.nest.bound_to(*THREADS) if self.at[x] is not ZERO})
        if not within(issuers(self.start) + self.count - 1, self.tile.size):
            raise self._refusal("a box is larger than the allocation domain of its cache")
        return is_swizzled

    def _is_needed(self, dims: Iterable[Axis]) -> Scalar:
        """The test that the box's corner is in the domain. TMA clips the rest, but only at the ends of its dims."""
        clipped = {ancestor for ancestor in self.at if any(self._leads_to(ancestor, dim) for dim in dims)}
        tests = list(range_tests(self.nest, self.kernel))
        if any(axis not in clipped and test.variables & self.elements.keys() for axis, test in tests):
            raise self._refusal("a split within a tile does not divide it, so a box would reach into the next tile")
        return all_of(self.at_corner(test) for _, test in tests)

    def _leads_to(self, axis: Axis, dim: Axis) -> bool:
        return axis == dim or any(self._leads_to(child, dim) for child in self.nest.children(axis))

    def _refusal(self, reason: str) -> ScheduleError:
        return ScheduleError(f"TMA cannot copy {self.tensor.name}: {reason}")
