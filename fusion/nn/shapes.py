"""The shapes that pass between ops: as the caller sees them, and as the matrices inside a fusion group."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import TypeAlias

from fusion.nn.op_defs import Bias, Glu, Linear, Norm, OpDef, Reshape, SwiGlu

Shape: TypeAlias = tuple[int, ...]


def shapes_between(op_defs: Sequence[OpDef], shape: Shape) -> list[Shape]:
    """The shape of each op's input, and then that of the last result."""
    return list(itertools.accumulate(op_defs, _result_shape, initial=shape))


def _result_shape(shape: Shape, op_def: OpDef) -> Shape:
    if not shape and isinstance(op_def, Bias | Glu | Linear | Norm | SwiGlu):
        raise ValueError(f"{op_def.name} takes a tensor with features, but its input is 0-d")
    match op_def:
        case Linear():
            return *shape[:-1], op_def.out_features
        case Glu() | SwiGlu():
            return *shape[:-1], shape[-1] // 2
        case Reshape():
            return op_def.result_shape(shape)
    return shape


def as_matrix(op_def: OpDef, shape: Shape) -> tuple[int, int]:
    """The rows and features of the op's input. The features are its last dim, or all dims that a norm normalises."""
    inner = len(op_def.shape) if isinstance(op_def, Norm) else 1
    if isinstance(op_def, Norm) and inner > 1 and shape[-inner:] != op_def.shape:
        raise ValueError(f"{op_def.name} normalises last dims of {list(op_def.shape)}, but its input is {list(shape)}")
    return math.prod(shape[:-inner]), int(math.prod(shape[-inner:]))


def on_matrices(op_defs: Sequence[OpDef], shapes: Sequence[Shape]) -> tuple[tuple[OpDef, ...], list[int]]:
    """A fusion group's ops as they act on matrices, and each one's input rows as a multiple of `DYNAMIC_ROWS`.

    A reshape between two ops changes the number of rows by a constant ratio. One at the end leaves the matrix as it is,
    because the caller gets a view of that.
    """
    if not any(isinstance(each, Reshape) for each in op_defs):
        return tuple(op_defs), [1] * len(op_defs)
    last = max(place for place, each in enumerate(op_defs) if not isinstance(each, Reshape))
    resolved, ratios = list(op_defs), [Fraction(1)]
    for place, op_def in enumerate(op_defs):
        ratio = ratios[-1]
        if isinstance(op_def, Reshape) and place < last:
            before, after = (as_matrix(op_def, shape)[1] for shape in shapes[place : place + 2])
            if before != after and not (before and after):
                raise ValueError(f"{op_def.name} cannot turn {before} features into {after} inside a fusion group")
            resolved[place], ratio = op_def._replace(shape=(-1, after)), ratio * Fraction(before or 1, after or 1)
        ratios.append(ratio)
    unit = math.lcm(*(ratio.denominator for ratio in ratios))
    return tuple(resolved[: last + 1]), [int(ratio * unit) for ratio in ratios[: last + 1]]
