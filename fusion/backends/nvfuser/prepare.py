"""Rewrites that a graph needs before nvFuser sees it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fusion.backends.nvfuser.translate import is_extern_call
from fusion.ir import primitives
from fusion.ir.arithmetic import apply
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.functions import where
from fusion.ir.graph import Graph
from fusion.ir.movement import reshape_groups
from fusion.ir.passes.simplify import fold_empty
from fusion.ir.scalar import ONE, ZERO, constant
from fusion.ir.tensor import (
    Assert,
    Broadcast,
    Copy,
    ExternMatmul,
    Gather,
    Input,
    Permute,
    Pointwise,
    Random,
    Reduce,
    Reshape,
    Slice,
    Tensor,
)


def is_empty(x: Tensor) -> bool:
    return ZERO in x.shape


def without_empty_operands(graph: Graph) -> Graph:
    """The graph with no value computed from an empty one."""
    return graph.rewritten(_skip_empty_operands)


def _skip_empty_operands(x: Tensor) -> Tensor:
    if (folded := fold_empty(x)) is not None:
        return folded
    if not any(map(is_empty, x.tensors)) or is_extern_call(x):
        return x
    match x:
        case ExternMatmul(operands=(_, _, Tensor() as bias)):
            return primitives.copy(primitives.broadcast(bias, x.shape, range(x.rank - bias.rank, x.rank)))
        case ExternMatmul():
            return primitives.full(x.shape, constant(0, x.dtype))
    raise RuntimeError(f"every index is out of range: {x} reads {x.source}, which is empty")


def with_host_offsets(graph: Graph) -> Graph:
    """Makes random offsets plain scalars, as nvFuser needs. Their part on the device is 0 outside graph capture."""

    def rewrite(x: Tensor) -> Tensor:
        if not isinstance(x, Random) or x.draw is None:
            return x
        seed, offset = x.scalars
        return replace(x, operands=(seed, apply("add", offset, constant(x.draw, offset.dtype))), draw=None)

    return graph.rewritten(rewrite)


def without_expanded_reductions(graph: Graph) -> Graph:
    """nvFuser loses the size of an expanded dim that a reduction keeps. So one slice is reduced, and then expanded."""
    expanded: dict[Tensor, set[int]] = defaultdict(set)

    def rewrite(x: Tensor) -> Tensor:
        if isinstance(x, Reduce) and (kept := expanded[x.source] - set(x.dims)):
            shape = [ONE if dim in kept else extent for dim, extent in enumerate(x.source.shape)]
            first = primitives.narrow(x.source, [ZERO] * len(shape), shape)
            x = primitives.broadcast(primitives.reduce(x.op, first, x.dims), x.shape, range(x.rank))
        expanded[x] = {dim for dim in _uniform_dims(x, expanded) if x.shape[dim] is not ONE}
        return x

    return graph.rewritten(rewrite)


def _uniform_dims(x: Tensor, expanded: Mapping[Tensor, set[int]]) -> set[int]:
    """Dims along which `x` is known not to vary, given the expanded dims of its operands."""
    match x:
        case Input():
            return {dim for dim, stride in enumerate(x.scalars) if stride is ZERO}
        case Broadcast():
            varying = (dim for dim, old in enumerate(x.source.shape) if old is not ONE)
            return set(range(x.rank)) - {x.dims[dim] for dim in varying if dim not in expanded[x.source]}
        case Permute():
            return {x.dims.index(dim) for dim in expanded[x.source]}
        case Reshape():
            groups = reshape_groups(x.source.shape, x.shape)
            return {dim for old, new in groups if expanded[x.source].issuperset(old) for dim in new}
        case Pointwise() | Slice() | Copy():
            return set.intersection(*(expanded[operand] for operand in x.tensors))
    return set()


@dataclass(frozen=True)
class DataCheck:
    """A check on data that runs outside nvFuser, which makes none."""

    subject: Gather | Assert
    violations: Tensor
    """A mask of the elements that fail. Torch counts them, as nvFuser fails on a sum that reads no tensor."""

    def message(self, evaluate: Evaluator) -> str:
        x = self.subject
        if isinstance(x, Assert):
            return x.message
        return f"a gather index is out of range for dim {x.dim}, whose size is {evaluate(x.source.shape[x.dim])}"


def with_data_checks(graph: Graph) -> tuple[Graph, list[DataCheck]]:
    """nvFuser checks no data. So failures are marked for the caller to report, and bad indices are replaced by 0."""
    checks = []

    def check(x: Tensor) -> Tensor:
        if isinstance(x, Assert):
            holds, value, _ = (a if isinstance(a, Tensor) else primitives.full(x.shape, a) for a in x.operands)
            checks.append(DataCheck(x, ~holds))
            return primitives.copy(value)
        if not isinstance(x, Gather):
            return x
        positions = primitives.cast(x.tensors[1], DataType.Int)
        outside = (positions < 0) | (positions >= x.source.shape[x.dim])
        checks.append(DataCheck(x, outside))
        return replace(x, operands=(x.source, where(outside, 0, positions)))

    return graph.rewritten(check), checks
