"""Walks a graph, and computes each value with the op table's references."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusion.backends.aten import random, unsigned
from fusion.backends.aten.tuple_scan import scan_tuples
from fusion.backends.outputs import with_own_memory
from fusion.ir import tensor as ir
from fusion.ir.attention.reference import expand_attention
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.extern import EXTERN_OPS
from fusion.ir.extern.matmuls import membership
from fusion.ir.graph import Graph
from fusion.ir.matmuls import as_extern_call
from fusion.ir.ops import OPS, REDUCTIONS, Promotion, convert, represent
from fusion.ir.values import Number

_SCATTER_NAMES = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin"}
_MOVED_AS = {
    torch.uint64: torch.int64,
    torch.float8_e4m3fn: torch.uint8,
    torch.float8_e5m2: torch.uint8,
    torch.float8_e8m0fnu: torch.uint8,
}
"""Types that torch cannot gather, scatter or concatenate on every device, and stand-ins of the same width."""


def evaluate_graph(
    graph: Graph, arguments: Sequence[Any], evaluate: Evaluator, device: torch.device
) -> list[torch.Tensor]:
    """One tensor for each of the graph's outputs. No argument is written: in-place outputs are left to the caller."""
    graph = expand_attention(graph)
    if any(isinstance(x, ir.Matmul) for x in graph.nodes):
        graph = graph.rewritten(lambda x: as_extern_call(x) if isinstance(x, ir.Matmul) else x)
    values: dict[ir.Tensor, torch.Tensor] = {
        declared: argument.detach().to(device)
        for declared, argument in zip(graph.inputs, arguments, strict=True)
        if isinstance(declared, ir.Tensor)
    }
    results = [output.value for output in graph.outputs]
    kept = set(results)
    with torch.autocast(device.type, enabled=False):
        for x in graph.nodes:
            if not isinstance(x, ir.Input):
                values[x] = _compute(x, [values[operand] for operand in x.tensors], evaluate, device)
            for operand in set(x.tensors) - kept:
                if graph.users[operand][-1] is x:
                    del values[operand]
    return with_own_memory(graph, arguments, [values[result] for result in results])


def _compute(x: ir.Tensor, tensors: list[torch.Tensor], evaluate: Evaluator, device: torch.device) -> torch.Tensor:
    shape, scalars = evaluate.all(x.shape), evaluate.all(x.scalars)
    match x:
        case ir.Pointwise(op="cast"):
            return convert(tensors[0], x.dtype)
        case ir.Pointwise():
            remaining = iter(tensors)
            operands = [
                next(remaining) if isinstance(each, ir.Tensor) else _full((), evaluate(each), each.dtype, device)
                for each in x.operands
            ]
            operands = [operand.expand(shape) for operand in operands]
            if isinstance(x, ir.Assert) and not operands[0].all():
                raise RuntimeError(x.message)
            return _pointwise(x, operands)
        case ir.Reduce() if any(tensors[0].shape[dim] == 0 for dim in x.dims):
            return _full(shape, REDUCTIONS[x.op].identity(x.dtype), x.dtype, device)
        case ir.Reduce():
            return _reduce(x, tensors[0])
        case ir.SegmentedReduce():
            return _reduce_spans(x, *tensors)
        case ir.TupleScan():
            return scan_tuples(x.combiner, tensors, x.dim)[x.component]
        case ir.Scan() if x.dtype is DataType.UInt64:
            return _from_bits(unsigned.scan(x.op, _bits(tensors[0]), x.dim), x.dtype)
        case ir.Scan():
            return REDUCTIONS[x.op].scan(tensors[0], x.dim)
        case ir.Iota():
            return torch.arange(shape[0], device=device).to(x.dtype.torch_dtype)
        case ir.Full():
            return _full(shape, scalars[0], x.dtype, device)
        case ir.Random():
            offset = _full((), scalars[1] + (x.draw or 0), DataType.Int, device)
            seed = _full((), scalars[0], DataType.Int, device)
            return random.draw(x, shape, sum(tensors[1:], seed), sum((words >> 2 for words in tensors[:1]), offset))
        case ir.Pad():
            return _pad(tensors[0], scalars[1:], _full(shape, scalars[0], x.dtype, device))
        case ir.Search():
            return torch.searchsorted(tensors[0].contiguous(), tensors[1].contiguous(), right=x.right)
        case ir.Membership():
            return membership(tensors[0], tensors[1], shape)
        case ir.ExternCall():
            return EXTERN_OPS[x.op](*tensors, *scalars)  # type: ignore[no-any-return]
        case ir.ResultOf():
            return tensors[0][x.position]  # The value of a `MultiResult` is a tuple.
    moved = _move(x, [_bits(tensor) for tensor in tensors], shape, scalars)
    return _from_bits(moved, x.dtype)


def _move(x: ir.Tensor, tensors: list[torch.Tensor], shape: Sequence[int], starts: Sequence[int]) -> torch.Tensor:
    source = tensors[0]
    match x:
        case ir.Broadcast():
            return source[tuple(slice(None) if dim in x.dims else None for dim in range(x.rank))].expand(shape)
        case ir.Permute():
            return source.permute(x.dims)
        case ir.Reshape():
            return source.reshape(shape)
        case ir.Slice():
            return source[tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))]
        case ir.Cat():
            return torch.cat(tensors, x.dim)
        case ir.Gather(or_zero=True):
            return source.gather(x.dim, tensors[1].long().clamp(min=0)).masked_fill(tensors[1] < 0, 0)
        case ir.Gather():
            return source.gather(x.dim, _checked("gather", tensors[1], source, x.dim))
        case ir.Scatter():
            arguments = x.dim, _checked("scatter", tensors[1], source, x.dim), tensors[2]
            return source.scatter_reduce(*arguments, _SCATTER_NAMES[x.op]) if x.op else source.scatter(*arguments)
        case ir.Copy() if x.order is None:
            return source.clone()
        case ir.Copy() if x.order is not None:
            return torch.empty_permuted(shape, x.order, dtype=source.dtype, device=source.device).copy_(source)
    raise RuntimeError(f"the aten back end cannot evaluate {x}")


def _pointwise(x: ir.Pointwise, operands: list[torch.Tensor]) -> torch.Tensor:
    if OPS[x.op].promote is Promotion.REINTERPRET:
        return OPS[x.op].reference(*operands).clone()
    if x.operands[-1].dtype is DataType.UInt64:
        return _from_bits(unsigned.apply(x.op, *map(_bits, operands)), x.dtype)
    if x.op == "where":
        return _from_bits(OPS[x.op].reference(*map(_bits, operands)), x.dtype)
    compute_type = x.operands[-1].dtype.compute_type
    return convert(OPS[x.op].reference(*(convert(operand, compute_type) for operand in operands)), x.dtype)


def _reduce(x: ir.Reduce, source: torch.Tensor) -> torch.Tensor:
    result = _bits(source)
    for dim in reversed(x.dims):
        if x.dtype is DataType.UInt64:
            result = unsigned.reduce(x.op, result, dim)
        else:
            result = REDUCTIONS[x.op].reference(result, dim)
    return _from_bits(result, x.dtype)


def _reduce_spans(
    x: ir.SegmentedReduce, source: torch.Tensor, starts: torch.Tensor, ends: torch.Tensor
) -> torch.Tensor:
    """Scatters each element to its span. Those that are in none go to a spare result in front, which is dropped."""
    spans = membership(starts, ends, (len(source),)) + 1
    totals = _full([len(starts) + 1, *source.shape[1:]], REDUCTIONS[x.op].identity(x.dtype), x.dtype, source.device)
    positions = spans.view(-1, *[1] * (x.rank - 1)).expand_as(source)
    return totals.scatter_reduce(0, positions, source, _SCATTER_NAMES[x.op])[1:]


def _full(shape: Sequence[int], value: Number, dtype: DataType, device: torch.device) -> torch.Tensor:
    if dtype is DataType.UInt64:
        return _from_bits(_full(shape, value, DataType.Int, device), dtype)
    wide = dtype.compute_type.torch_dtype
    held = represent(value, DataType.from_torch(wide))
    return convert(torch.full(shape, held, dtype=wide, device=device), dtype)


def _pad(source: torch.Tensor, before: Sequence[int], filled: torch.Tensor) -> torch.Tensor:
    inside = filled
    for dim, width in enumerate(before):
        start = max(width, 0)
        length = min(width + source.shape[dim], filled.shape[dim]) - start
        if length <= 0:
            return filled
        inside, source = inside.narrow(dim, start, length), source.narrow(dim, start - width, length)
    inside.copy_(source)
    return filled


def _checked(op: str, positions: torch.Tensor, source: torch.Tensor, dim: int) -> torch.Tensor:
    """Checks the positions, and gives them as int64. Left to torch, a bad one would destroy the CUDA context."""
    positions, size = positions.long(), source.shape[dim] if source.dim() else 1
    if len(outside := positions[(positions < 0) | (positions >= size)]):
        raise RuntimeError(f"{op} index {outside[0].item()} is out of range for dim {dim}, whose size is {size}")
    return positions


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_MOVED_AS[tensor.dtype]) if tensor.dtype in _MOVED_AS else tensor


def _from_bits(bits: torch.Tensor, dtype: DataType) -> torch.Tensor:
    return bits if bits.dtype == dtype.torch_dtype else bits.view(dtype.torch_dtype)
