"""nvFuser's broadcasting: which extents stretch, and the run-time checks that make the others agree.

An extent of 1 stretches. A symbolic size of an input never does, even if it is 1 in some run. An extent that is
computed at run time, as by a slice or a reshape, stretches in the runs where it turns out to be 1.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusion.frontend.builder.handles import TensorView
from fusion.frontend.builder.recording import current, require
from fusion.ir import Scalar, Tensor, index, primitives
from fusion.ir.arithmetic import apply
from fusion.ir.scalar import FALSE, ONE, ZERO
from fusion.ir.tensor import Shape


def may_stretch(extent: Scalar) -> bool:
    if extent in current().input_sizes or index.known_divisor(extent) != 1:
        return False
    return apply("eq", extent, ONE) is not FALSE


def require_size(extent: Scalar, what: str) -> None:
    require(apply("ge", extent, ZERO), f"{what} would have the negative size {{0}}", extent)


def require_equal(first: Scalar, second: Scalar, what: str) -> None:
    """Records a check that two extents are equal. `what` names them in the message, unless they are sizes of inputs."""
    recording = current()
    if apply("eq", second, first) in recording.checks:
        return
    sizes = recording.input_sizes
    if first in sizes and (second not in sizes or sizes[second] < sizes[first]):
        first, second = second, first
    if second in sizes:
        position, dim = sizes[second]
        other = f"input {sizes[first][0]} fixed that extent to {{0}}" if first in sizes else "it must be {0}"
        message = f"input {position} has size {{1}} in dim {dim}, but {other}"
    else:
        message = f"the sizes in {what} must agree, but are {{0}} and {{1}}"
    require(apply("eq", first, second), message, first, second)


def require_stretchable(extent: Scalar, target: Scalar, what: str) -> None:
    if extent is ONE or extent is target:
        return
    if may_stretch(extent):
        fits = apply("logical_or", apply("eq", extent, target), apply("eq", extent, ONE))
        require(fits, f"size {{0}} in {what} does not broadcast to {{1}}", extent, target)
    else:
        require_equal(target, extent, what)


def common_extent(extents: Sequence[Scalar], what: str) -> Scalar:
    """The extent that all of these broadcast to."""
    candidates = [extent for extent in dict.fromkeys(extents) if extent is not ONE]
    if len(candidates) <= 1:
        return candidates[0] if candidates else ONE
    if rigid := [extent for extent in candidates if not may_stretch(extent)]:
        target = min(rigid, key=lambda extent: (not extent.is_constant, extent.op != "symbol"))
    else:
        target = _first_not_one(list(dict.fromkeys(each for extent in candidates for each in _choices(extent))))
    for extent in candidates:
        require_stretchable(extent, target, what)
    return target


def _first_not_one(extents: Sequence[Scalar]) -> Scalar:
    first, *rest = extents
    return apply("where", apply("eq", first, ONE), _first_not_one(rest), first) if rest else first


def _choices(extent: Scalar) -> list[Scalar]:
    """Undoes `_first_not_one`, so that a chain of ops does not nest its own results ever deeper."""
    if extent.op == "where" and extent.args[0] is apply("eq", extent.args[2], ONE):
        return [extent.args[2], *_choices(extent.args[1])]
    return [extent]


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """The shape that all of `shapes` broadcast to, aligned at their last dims."""
    rank = max(map(len, shapes))
    padded = [(ONE,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(common_extent(extents, f"dim {dim}") for dim, extents in enumerate(zip(*padded)))


def stretch(x: Tensor, shape: Shape) -> Tensor:
    """Broadcasts `x` to a shape that it has been checked to broadcast to."""
    if x.rank == len(shape) and not any(a is not b and may_stretch(a) for a, b in zip(x.shape, shape)):
        return x
    return primitives.broadcast(x, shape, range(len(shape) - x.rank, len(shape)))


def expanded_dims(operands: Sequence[TensorView], shape: Shape) -> list[int]:
    """The dims of an elementwise result in which every operand is a broadcast or expanded."""

    def is_uniform(x: TensorView, dim: int) -> bool:
        own = dim - (len(shape) - x.ndim)
        return own < 0 or own in x._expanded or x._value.shape[own] is ONE

    return [dim for dim, extent in enumerate(shape) if extent is not ONE and all(is_uniform(x, dim) for x in operands)]
