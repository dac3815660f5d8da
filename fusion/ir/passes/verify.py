"""Checks that a graph is well formed. A failure is a fault of the front end or pass that made it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusion.ir.attention import AttentionNode, score_shape
from fusion.ir.dtypes import DataType, Kind
from fusion.ir.extern import EXTERN_OPS
from fusion.ir.graph import Graph
from fusion.ir.matmuls import accumulator_type
from fusion.ir.ops import OPS, REDUCTIONS, Promotion
from fusion.ir.scalar import ONE, Scalar
from fusion.ir.tensor import (
    Assert,
    Broadcast,
    Cat,
    Copy,
    ExternCall,
    ExternMatmul,
    Full,
    Gather,
    GroupedBy,
    Input,
    Matmul,
    Membership,
    MultiResult,
    Pad,
    Permute,
    Pointwise,
    Random,
    Reduce,
    Reshape,
    ResultOf,
    Scan,
    Scatter,
    Search,
    SegmentedReduce,
    Slice,
    Tensor,
    TupleScan,
)

ATOMIC_TYPES = (DataType.Float, DataType.Double, DataType.Int32, DataType.Int)
"""The types that a scatter can reduce."""


class MalformedGraph(RuntimeError):
    """A graph breaks a rule of the IR."""


def verify(graph: Graph) -> Graph:
    """Returns `graph`, or raises `MalformedGraph` with the first value that breaks a rule."""
    inputs = set(graph.inputs)
    for each in graph.nodes:
        if isinstance(each, Input) and each not in inputs:
            raise MalformedGraph(f"{each} is read, but is not an input")
        for broken in _broken_rules(each):
            raise MalformedGraph(f"{each} of {list(each.operands)}: {broken}")
    for output in graph.outputs:
        if isinstance(output.value, MultiResult):
            raise MalformedGraph(f"{output.value} has several results, so it cannot be an output")
        if output.target is not None:
            target = graph.inputs[output.target]
            if not (isinstance(target, Input) and target.dtype is output.value.dtype):
                raise MalformedGraph(f"{output.value} cannot be written into {target}")
    return graph


def _agree(first: Sequence[Scalar], second: Sequence[Scalar]) -> bool:
    """Whether two shapes can be equal. Symbolic extents are left to the graph's checks."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a is b or not (a.is_constant and b.is_constant) for a, b in pairs)


def _broken_rules(x: Tensor) -> Iterator[str]:
    if any(extent.dtype is not DataType.Index for extent in x.shape):
        yield "an extent is not an Index"
    if isinstance(x, Pointwise):
        yield from _broken_pointwise_rules(x)
    elif x.tensors and x.source.dtype is not x.dtype and not _has_own_type(x):
        yield "the type changes without a cast"
    if isinstance(x, Scatter) and x.op is not None and x.dtype not in ATOMIC_TYPES:
        yield f"a scatter cannot reduce {x.dtype.name}"
    if not isinstance(x, ResultOf) and any(isinstance(each, MultiResult) for each in x.tensors):
        yield "it reads a node that has several results without choosing one"
    if not _has_valid_form(x):
        yield "its shape, dims or operands do not fit together"


def _has_own_type(x: Tensor) -> bool:
    """Whether the type of `x` may differ from that of its first operand."""
    kinds = Matmul | Membership | Random | Search | ExternCall | MultiResult | ResultOf
    return isinstance(x, kinds) and not (isinstance(x, ExternMatmul) and x.op != "int_mm")


def _broken_pointwise_rules(x: Pointwise) -> Iterator[str]:
    if not x.tensors or not all(_agree(operand.shape, x.shape) for operand in x.tensors):
        yield "the shape changes without a broadcast"
    if x.op == "cast":
        return
    op, types = OPS[x.op], [operand.dtype for operand in x.operands]
    if len(types) != op.arity:
        yield f"{x.op} takes {op.arity} operands"
    if op.promote is Promotion.SELECT and types.pop(0) is not DataType.Bool:
        yield "the condition is not Bool"
    if len(set(types)) != 1 or op.result_type(types[0]) is not x.dtype:
        yield "the types differ without a cast"
    if op.promote is Promotion.REINTERPRET and types[0].itemsize != x.dtype.itemsize:
        yield "a bit cast changes the width"
    if types[0].kind not in op.kinds:
        yield f"{x.op} is not defined for {types[0].name}"


def _has_valid_form(x: Tensor) -> bool:
    match x:
        case Input():
            return sorted(x.order) == list(range(x.rank)) and len(x.operands) in (0, x.rank)
        case Assert():
            return x.op == "where" and x.operands[1] is x.operands[2]
        case Broadcast():
            kept = [
                x.shape[dim] if extent is not ONE else ONE for extent, dim in zip(x.source.shape, x.dims, strict=False)
            ]
            return list(x.dims) == sorted(set(x.dims)) and len(x.dims) == x.source.rank and _agree(kept, x.source.shape)
        case Permute():
            return sorted(x.dims) == list(range(x.rank)) and _agree([x.source.shape[dim] for dim in x.dims], x.shape)
        case Reshape():
            return _agree([x.numel], [x.source.numel])
        case Slice():
            return len(x.scalars) == x.rank == x.source.rank
        case Pad():
            return len(x.scalars) - 1 == x.rank == x.source.rank and x.scalars[0].dtype is x.dtype
        case Cat():
            return all(part.rank == x.rank and part.dtype is x.dtype for part in x.tensors)
        case Gather() | Scatter():
            return all(operand.rank == x.rank for operand in x.tensors) and x.tensors[1].dtype.kind is Kind.INTEGER
        case Search():
            boundaries, values = x.tensors
            fits = boundaries.rank == 1 or _agree(boundaries.shape[:-1], values.shape[:-1])
            return fits and boundaries.dtype is values.dtype and _agree(values.shape, x.shape)
        case Reduce():
            kept = [extent for dim, extent in enumerate(x.source.shape) if dim not in x.dims]
            return x.op in REDUCTIONS and not x.dtype.is_narrow and _agree(kept, x.shape)
        case SegmentedReduce():
            fits = _are_spans(x.tensors[1:]) and _agree((*x.tensors[1].shape, *x.source.shape[1:]), x.shape)
            return x.op in REDUCTIONS and not x.dtype.is_narrow and fits
        case TupleScan():
            is_typed = [each.dtype for each in x.tensors] == [each.dtype for each in x.combiner.results]
            return is_typed and x.dim in range(x.rank) and all(_agree(each.shape, x.shape) for each in x.tensors)
        case Scan():
            fits = x.dim in range(x.rank) and _agree(x.source.shape, x.shape)
            return x.op in REDUCTIONS and not x.dtype.is_narrow and fits
        case Full():
            return x.scalars[0].dtype is x.dtype
        case Random():
            integers = all(operand.dtype is DataType.Int for operand in x.operands) and len(x.scalars) == 2
            offsets = len(x.tensors) <= 2 and not any(operand.rank for operand in x.tensors)
            return integers and offsets and x.dtype in (DataType.Float, DataType.Double, DataType.Int)
        case Copy():
            return _agree(x.source.shape, x.shape) and (x.order is None or sorted(x.order) == list(range(x.rank)))
        case Matmul():
            return _has_valid_matrices(x) and _has_valid_scales(x) and x.dtype is accumulator_type(x.source.dtype)
        case Membership():
            return _are_spans(x.tensors) and (x.rank == 1 or _agree(x.shape[:-1], x.source.shape))
        case AttentionNode():
            return _has_valid_heads(x)
        case ResultOf():
            return isinstance(x.source, MultiResult)
        case ExternCall():
            return x.op in EXTERN_OPS
    return True


def _has_valid_matrices(x: Matmul) -> bool:
    (a, b), (*batch, rows, columns) = x.matrices, x.shape
    left, right = batch, batch
    if x.grouping is not None and x.grouping.by is GroupedBy.ROW_IDS:
        left, right = [], list(b.shape[:1])
        if batch or [each.dtype.kind for each in x.bounds] != [Kind.INTEGER] or not _agree(x.bounds[0].shape, [rows]):
            return False
    elif x.grouping is not None:
        if not _are_spans(x.bounds) or (batch and not _agree(batch, x.bounds[0].shape)):
            return False
        left, right = ([], []) if x.grouping.by is GroupedBy.K else (batch, list(x.bounds[0].shape))
    k, are_fp8 = a.shape[-1], a.dtype.itemsize == b.dtype.itemsize == 1
    fits = _agree(a.shape, (*left, rows, k)) and _agree(b.shape, (*right, k, columns))
    return fits and (a.dtype is b.dtype or are_fp8)


def _has_valid_heads(x: AttentionNode) -> bool:
    (query, key, value), (scores, mask, summary, keep) = x.qkv, x.formulas
    if any(each.rank != 4 or each.dtype is not query.dtype for each in x.matrices):
        return False
    types = (scores.dtype, summary.dtype, keep.dtype) == (DataType.Float, DataType.Int32, DataType.Bool)
    shapes = _agree(query.shape[::3], key.shape[::3]) and _agree(key.shape[:3], value.shape[:3])
    shapes &= _agree(scores.shape, score_shape(query, key))
    return types and shapes and mask.dtype in (DataType.Bool, DataType.Float)


def _has_valid_scales(x: Matmul) -> bool:
    if x.block is None:
        return True
    (a, b), (left, right) = x.matrices, x.scales
    straddles = x.grouping is not None and x.grouping.by is GroupedBy.K and x.grouping.alignment % x.block
    blocks = left.shape[-1]
    fits = _agree(left.shape, (*a.shape[:-1], blocks)) and _agree(right.shape, (*b.shape[:-2], blocks, b.shape[-1]))
    return fits and not straddles and left.dtype is right.dtype is DataType.Float


def _are_spans(bounds: Sequence[Tensor]) -> bool:
    kinds = [(each.rank, each.dtype.kind) for each in bounds]
    return kinds == [(1, Kind.INTEGER)] * 2 and _agree(bounds[0].shape, bounds[1].shape)
