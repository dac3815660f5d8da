"""Loop nests, and the transforms that shape them: split, merge, widen, swizzle, reorder and bind."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from fusion.ir.arithmetic import apply
from fusion.ir.index import ceil_divide, product
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index, variable


class ScheduleError(RuntimeError):
    """A schedule that cannot be lowered."""


class ParallelType(enum.Enum):
    """How a loop runs. The names are nvFuser's: `block_x` is `threadIdx.x`, and `grid_x` is `blockIdx.x`."""

    serial = enum.auto()
    unroll = enum.auto()
    unswitch = enum.auto()
    """Unrolled, with its predicates hoisted into one test in front of a copy that has none."""
    vectorize = enum.auto()
    block_x = enum.auto()
    block_y = enum.auto()
    block_z = enum.auto()
    cluster = enum.auto()
    """The blocks of a cluster, which can reduce together."""
    grid_x = enum.auto()
    grid_y = enum.auto()
    grid_z = enum.auto()
    mesh_x = enum.auto()
    mesh_y = enum.auto()
    mesh_z = enum.auto()
    mma = enum.auto()
    tma = enum.auto()
    """No loop at all: one TMA instruction copies the whole axis."""
    stream = enum.auto()


IN_THREAD = (ParallelType.serial, ParallelType.unroll, ParallelType.unswitch, ParallelType.vectorize)
THREADS = (ParallelType.block_x, ParallelType.block_y, ParallelType.block_z)
BLOCKS = (ParallelType.cluster, ParallelType.grid_x, ParallelType.grid_y, ParallelType.grid_z)


@dataclass(frozen=True)
class Axis:
    """A range of indices, like nvFuser's `IterDomain`.

    Its name records how it was made, so equal transforms of equal axes give equal axes.
    """

    name: str
    extent: Scalar

    @property
    def index(self) -> Scalar:
        return variable(self.name, self.extent)


@dataclass(frozen=True)
class Split:
    """Splits `whole` in two, with `whole = outer * inner.extent + inner`. The new axes may overshoot its extent."""

    whole: Axis
    outer: Axis
    inner: Axis


@dataclass(frozen=True)
class Merge:
    """Flattens two axes into one, with `whole = outer * inner.extent + inner`."""

    outer: Axis
    inner: Axis
    whole: Axis


@dataclass(frozen=True)
class Widen:
    """Pads `original` to `wide`, which starts `shift` elements earlier so that vectors begin at aligned addresses."""

    original: Axis
    wide: Axis
    shift: Scalar
    is_halo: bool = False
    """True if `original` is a tile, and the padding is part of the domain too, as it belongs to the next tile."""


@dataclass(frozen=True)
class Swizzle:
    """Permutes `y` anew for each index of `x`, with `x = new_x` and `y = new_y ^ new_x`, modulo the extent of `y`."""

    x: Axis
    y: Axis
    new_x: Axis
    new_y: Axis

    def permuted(self, x: Scalar, y: Scalar) -> Scalar:
        """The position on `y` from that on `new_y`, or the reverse: the permutation is its own inverse."""
        return apply("bitwise_xor", y, x) % self.y.extent


Transform: TypeAlias = Split | Merge | Widen | Swizzle


@dataclass(frozen=True)
class Loop:
    """An axis, and how the loop over it runs."""

    axis: Axis
    binding: ParallelType = ParallelType.serial


@dataclass(frozen=True)
class Nest:
    """Loops, outermost first, and the transforms that made them from the root axes."""

    roots: tuple[Axis, ...]
    loops: tuple[Loop, ...]
    transforms: tuple[Transform, ...] = ()

    @staticmethod
    def over(*roots: Axis) -> Nest:
        return Nest(roots, tuple(map(Loop, roots)))

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(loop.axis for loop in self.loops)

    @property
    def volume(self) -> Scalar:
        """The number of points in the domain, without the overshoot of splits."""
        return product(axis.extent for axis in self.roots)

    @property
    def own_loops(self) -> list[Loop]:
        """The loops that one thread runs by itself, other than those of extent 1."""
        return [loop for loop in self.loops if loop.binding in IN_THREAD and loop.axis.extent is not ONE]

    @property
    def removed(self) -> frozenset[Axis]:
        """The axes whose loops `without` has dropped."""
        return self._leaves(self.roots).difference(self.axes)

    def bound_to(self, *bindings: ParallelType) -> tuple[Axis, ...]:
        return tuple(loop.axis for loop in self.loops if loop.binding in bindings)

    def split(self, position: int, factor: int, *, inner: bool = True) -> Nest:
        """Splits a loop in two. The inner loop gets the extent `factor`, or the outer one does if not `inner`."""
        whole = self.loops[position].axis
        extents = (ceil_divide(whole.extent, factor), as_index(factor))
        stem = f"{whole.name}{'/' if inner else ':'}{factor}"
        outer_axis, inner_axis = map(Axis, (f"{stem}.outer", f"{stem}.inner"), extents if inner else extents[::-1])
        return self.transformed(Split(whole, outer_axis, inner_axis))

    def merge(self, outer_position: int, inner_position: int) -> Nest:
        outer, inner = self.loops[outer_position].axis, self.loops[inner_position].axis
        whole = Axis(f"({outer.name}*{inner.name})", outer.extent * inner.extent)
        return self.transformed(Merge(outer, inner, whole))

    def widen(self, position: int, extent: Scalar, shift: Scalar) -> Nest:
        """Pads a loop to `extent`, which must cover the axis after its `shift`. That may depend on other root axes."""
        original = self.loops[position].axis
        if extent is original.extent and shift is ZERO:
            return self
        return self.transformed(Widen(original, Axis(f"{original.name}.wide", extent), shift))

    def with_halo(self, position: int, halo: int) -> Nest:
        """Extends the inner loop of a split by `halo` iterations, which the next tile makes too."""
        tile = self.loops[position].axis
        wide = Axis(f"{tile.name}.halo", tile.extent + halo)
        return self.transformed(Widen(tile, wide, ZERO, is_halo=True)) if halo else self

    def swizzle(self, x_position: int, y_position: int) -> Nest:
        """Swizzles the loop at `y_position`, whose extent must be a power of two, by that at `x_position`."""
        x, y = self.loops[x_position].axis, self.loops[y_position].axis
        stem = f"({x.name}^{y.name})"
        return self.transformed(Swizzle(x, y, Axis(f"{stem}.x", x.extent), Axis(f"{stem}.y", y.extent)))

    def reorder(self, order: Iterable[int]) -> Nest:
        return replace(self, loops=tuple(self.loops[position] for position in order))

    def bind(self, position: int, binding: ParallelType) -> Nest:
        loops = list(self.loops)
        loops[position] = Loop(loops[position].axis, binding)
        return replace(self, loops=tuple(loops))

    def split_and_bind(self, position: int, outermost: ParallelType, *factors: tuple[ParallelType, int]) -> Nest:
        """Splits a loop by each of `factors`, a binding and an extent, outermost first. A factor of 1 makes no loop.

        What remains of the extent becomes a loop around them all, bound to `outermost`.
        """
        nest = self
        for binding, extent in reversed(factors):
            if extent > 1:
                nest = nest.split(position, extent).bind(position + 1, binding)
        return nest.bind(position, outermost)

    def without(self, axes: Iterable[Axis]) -> Nest:
        """The nest without the loops over `axes`, for a value that does not vary along them."""
        dropped = set(axes)
        return replace(self, loops=tuple(loop for loop in self.loops if loop.axis not in dropped))

    def descendants(self, *ancestors: Axis) -> frozenset[Axis]:
        """The loop axes that were made from any of `ancestors`."""
        return self._leaves(ancestors).intersection(self.axes)

    def in_order_within(self, axis: Axis) -> list[Axis]:
        """The axes that the transforms have made from `axis`, from the slowest to the fastest."""
        return [x for each in self.children(axis) for x in self.in_order_within(each)] or [axis]

    def children(self, axis: Axis) -> tuple[Axis, ...]:
        """The axes that the transform which consumes `axis` produces. There are none if no transform does."""
        return next((results(each) for each in self.transforms if axis in sources(each)), ())

    def has(self, axis: Axis) -> bool:
        """Whether the axis is a root or the result of a transform."""
        return axis in self.roots or any(axis in results(each) for each in self.transforms)

    def leading(self, count: int) -> Nest:
        """The first `count` loops, with only the transforms that made them."""
        needed, transforms = set(self.axes[:count]), []
        for transform in reversed(self.transforms):
            if needed.intersection(results(transform)):
                needed.update(sources(transform))
                transforms.append(transform)
        return Nest(self.roots, self.loops[:count], tuple(reversed(transforms)))

    def covers(self, axis: Axis) -> bool:
        """Whether all the loops that were made from `axis` are still there."""
        return self._leaves([axis]).issubset(self.axes)

    def _leaves(self, ancestors: Iterable[Axis]) -> frozenset[Axis]:
        leaves = frozenset(ancestors)
        for transform in self.transforms:
            if leaves.intersection(sources(transform)):
                leaves = leaves.difference(sources(transform)).union(results(transform))
        return leaves

    def coordinates(self, known: Mapping[Axis, Scalar]) -> dict[Axis, Scalar]:
        """Applies the transforms to a point: from its `known` positions on some axes, those on the derived axes."""
        at = {**{root: ZERO for root in self.roots if root.extent is ONE}, **known}
        for transform in self.transforms:
            if all(axis in at for axis in sources(transform)):
                match transform:
                    case Split(whole, outer, inner):
                        found = {outer: at[whole] // inner.extent, inner: at[whole] % inner.extent}
                    case Merge(outer, inner, whole):
                        found = {whole: at[outer] * inner.extent + at[inner]}
                    case Widen(original, wide, shift):
                        found = {wide: at[original] + shift}
                    case Swizzle(x, y, new_x, new_y):
                        found = {new_x: at[x], new_y: transform.permuted(at[x], at[y])}
                at = found | at
        return at

    def transformed(self, transform: Transform) -> Nest:
        """Applies a transform. New loops take the place of the first that it consumes, but a swizzle moves none."""
        if isinstance(transform, Swizzle):
            renamed = dict(zip(sources(transform), map(Loop, results(transform))))
            loops = [renamed.get(loop.axis, loop) for loop in self.loops]
        else:
            positions = [self.axes.index(axis) for axis in sources(transform)]
            loops = [loop for position, loop in enumerate(self.loops) if position not in positions]
            loops[min(positions) : min(positions)] = map(Loop, results(transform))
        return Nest(self.roots, tuple(loops), (*self.transforms, transform))

    def resized(self, resize: Callable[[Axis], Axis]) -> Nest:
        """The same nest, with each axis replaced by `resize(axis)`. The nest must have no widened axis."""
        transforms = (type(each)(*map(resize, vars(each).values())) for each in self.transforms)  # type: ignore[arg-type]
        loops = (Loop(resize(loop.axis), loop.binding) for loop in self.loops)
        return Nest(tuple(map(resize, self.roots)), tuple(loops), tuple(transforms))


def sources(transform: Transform) -> tuple[Axis, ...]:
    """The axes that a transform consumes."""
    match transform:
        case Split():
            return (transform.whole,)
        case Merge():
            return transform.outer, transform.inner
        case Swizzle():
            return transform.x, transform.y
    return (transform.original,)


def results(transform: Transform) -> tuple[Axis, ...]:
    """The axes that a transform produces, outermost first."""
    match transform:
        case Split():
            return transform.outer, transform.inner
        case Merge():
            return (transform.whole,)
        case Swizzle():
            return transform.new_x, transform.new_y
    return (transform.wide,)
