"""Checks a call's arguments against a graph's inputs, and binds the graph's symbols to them."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch

from fusion.ir.dtypes import DataType, Kind
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph
from fusion.ir.ops import highest, lowest, represent
from fusion.ir.scalar import Scalar
from fusion.ir.tensor import Input


def bind(graph: Graph, arguments: Sequence[Any], *, examples: bool = False) -> Evaluator:
    """Returns an evaluator for this call. Raises `RuntimeError` if an argument is not what its input declares.

    With `examples`, the arguments only serve for planning, so they are not checked and need no memory.
    """
    if len(arguments) != len(graph.inputs):
        raise RuntimeError(f"the definition has {len(graph.inputs)} inputs, but {len(arguments)} were given")
    evaluate = Evaluator()
    for position, (declared, given) in enumerate(zip(graph.inputs, arguments, strict=True)):
        if isinstance(declared, Scalar):
            evaluate.bind(declared, _number(f"input {position}", declared.dtype, given))
        elif isinstance(declared, Input):
            if not examples:
                _check_tensor(f"input {position}", declared, given)
            for extent, size in zip(declared.shape, given.shape, strict=True):
                evaluate.bind(extent, size)
    for check in graph.checks:
        if not evaluate(check.condition):
            raise RuntimeError(check.message.format(*evaluate.all(check.values)))
    for output in graph.outputs:
        if output.target is not None:
            _check_target(f"input {output.target}", arguments[output.target], evaluate.all(output.value.shape))
    return evaluate


def common_device(arguments: Sequence[Any], requested: torch.device | None) -> torch.device | None:
    """The device of the tensor arguments, or `requested`. A 0-d CPU tensor may go with any device, so it is ignored."""
    device, chosen_by = requested, "the requested device is"
    if device is not None and device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_available() else 0)
    for position, given in enumerate(arguments):
        if isinstance(given, torch.Tensor) and not is_host_scalar(given):
            if device is None:
                device, chosen_by = given.device, f"input {position} is on"
            if given.device != device:
                raise RuntimeError(f"input {position} is on {given.device}, but {chosen_by} {device}")
    return device


def is_host_scalar(given: object) -> bool:
    return isinstance(given, torch.Tensor) and given.dim() == 0 and given.is_cpu


def _number(name: str, dtype: DataType, given: object) -> Any:
    kinds = ((bool, Kind.BOOL), (numbers.Integral, Kind.INTEGER), (numbers.Real, Kind.FLOAT))
    if next((kind for python_type, kind in kinds if isinstance(given, python_type)), None) is not dtype.kind:
        shown = f"the {type(given).__name__} {given}" if isinstance(given, numbers.Number) else _described(given)
        raise RuntimeError(f"{name} is {shown}, but a scalar of type {dtype.name} was declared")
    number: Any = given
    if dtype.kind is Kind.INTEGER and not lowest(dtype) <= number <= highest(dtype):
        raise TypeError(f"{name} is {given}, which does not fit the declared type {dtype.name}")
    return represent(number, dtype)


def _described(given: object) -> str:
    return "a tensor" if isinstance(given, torch.Tensor) else f"of type {type(given).__name__}"


def _check_tensor(name: str, declared: Input, given: object) -> None:
    if not isinstance(given, torch.Tensor):
        raise RuntimeError(f"{name} is {_described(given)}, but a tensor was declared")
    if given.layout is not torch.strided or given.is_nested:
        raise RuntimeError(f"{name} is {'nested' if given.is_nested else given.layout}, but it must be torch.strided")
    if type(given).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise RuntimeError(f"{name} is a {type(given).__name__}, but a tensor with memory of its own is needed")
    if given.device.type not in ("cpu", "cuda"):
        raise RuntimeError(f"{name} is on {given.device}, but it must be on a CPU or a CUDA device")
    if given.dim() != declared.rank:
        raise RuntimeError(f"{name} has rank {given.dim()}, but rank {declared.rank} was declared")
    if given.dtype != declared.dtype.torch_dtype:
        raise RuntimeError(f"{name} has dtype {given.dtype}, but {declared.dtype.torch_dtype} was declared")
    if declared.on_host and not given.is_cpu:
        raise RuntimeError(f"{name} is on {given.device}, but it was declared with is_cpu=True")
    for dim, (extent, size) in enumerate(zip(declared.shape, given.shape, strict=True)):
        if extent.is_constant and extent.value != size:
            raise RuntimeError(f"{name} has size {size} in dim {dim}, but size {extent.value} was declared")
    if given.numel() and declared.contiguity:
        _check_strides(name, declared, given)


def _check_strides(name: str, declared: Input, given: torch.Tensor) -> None:
    """Raises if the strides break a promise in `declared.contiguity`."""
    dense: int | None = 1
    for dim in reversed(declared.order):
        size, stride, promise = given.size(dim), given.stride(dim), declared.contiguity[dim]
        if size == 1:  # Its stride is arbitrary, so without a promise the next dim's cannot be checked.
            dense = None if promise is False else dense
        elif promise is None and stride:
            raise RuntimeError(f"{name} has stride {stride} in dim {dim}, but it was declared expanded (stride 0)")
        elif promise and dense not in (None, stride):
            raise RuntimeError(f"{name} has stride {stride} in dim {dim}, but contiguity (stride {dense}) was declared")
        elif promise is not None:
            dense = stride * size


def _check_target(name: str, given: torch.Tensor, shape: tuple[int, ...]) -> None:
    """Raises if an output of this shape cannot be written in place into `given`."""
    if tuple(given.shape) != shape:
        raise RuntimeError(f"{name} has shape {tuple(given.shape)}, but the output written into it has shape {shape}")
    if given.numel() and _overlaps_itself(given):
        raise RuntimeError(
            f"{name} is written in place, but with shape {shape} and strides {given.stride()} its elements overlap"
        )


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    dims = sorted((stride, size) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)
    reach = 0
    for stride, size in dims:
        if stride == 0:
            return True
        if stride <= reach:  # Interleaved dims may still miss each other, and only the offsets can tell.
            offsets = torch.zeros(1, dtype=torch.int64, device="cpu")
            for step, count in dims:
                offsets = (offsets[:, None] + torch.arange(count, device="cpu") * step).flatten()
            return len(torch.unique(offsets)) < len(offsets)
        reach += stride * (size - 1)
    return False
