"""Checks a sequence of ops against its tensors and cuts it into fusion groups, all before anything is launched."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from fusion.frontend.inlining import is_traced
from fusion.ir import DataType
from fusion.nn.fusion_groups import trace
from fusion.nn.launching import TensorOrList
from fusion.nn.op_defs import Add, Linear, OpDef
from fusion.nn.quantized import QuantizedTensor, as_plain, is_symbolic
from fusion.nn.rules import fuse, is_multi_dim_norm
from fusion.nn.shapes import Shape, as_matrix, on_matrices, shapes_between
from fusion.nn.signatures import DYNAMIC_ROWS, Argument, Signature
from fusion.nn.tape import Settings
from fusion.nn.thread_state import this_thread

OpTensors: TypeAlias = Mapping[str, TensorOrList]
"""One op's parameters, extra inputs and scaling state, under the names that its definition reads."""
Fields = TypeVar("Fields")

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_INTEGERS = (torch.int32, torch.int64)
_PER_ROW = ("probs", "addend")


class PlannedGroup(NamedTuple):
    """A fusion group with the tensors and shapes of one call."""

    signature: Signature
    tensors: dict[str, TensorOrList]
    """All its arguments but the input. An argument with an entry for each row has its leading dims flattened."""
    input_shape: Shape
    """The shape of the input, flattened to a matrix."""
    output_shape: Shape
    """The shape of the result as the caller sees it."""
    rows: int
    """The value of `DYNAMIC_ROWS`. It is the input's number of rows, unless a reshape inside the group joins rows."""
    start: int
    """The position of its first op in the whole sequence."""


def plan(op_defs: Sequence[OpDef], tensors: Sequence[OpTensors], settings: Settings, x: Tensor) -> list[PlannedGroup]:
    """The fusion groups that run the ops on `x`. Raises `ValueError` if a tensor does not fit its op."""
    if not isinstance(x, Tensor) or x.dtype not in FLOATS:
        found = f"a tensor of {x.dtype}" if isinstance(x, Tensor) else f"of type {type(x).__name__}"
        raise ValueError(f"{op_defs[0].name} takes an FP32, FP16 or BF16 tensor, but its input is {found}")
    if is_in_graph := is_symbolic(x):
        op_defs, settings = _specialize(tuple(op_defs)), _specialize(settings)
    planned, shapes = [], shapes_between(op_defs, tuple(x.shape))
    x_argument = _describe("input", x)
    for places in _fusion_groups(tuple(op_defs)):
        start, stop = places.start, places.stop
        matrix = as_matrix(op_defs[start], shapes[start])
        group_ops, multiples = on_matrices(op_defs[start:stop], shapes[start : stop + 1])
        arguments = [x_argument._replace(shape=(DYNAMIC_ROWS * multiples[0], matrix[1]))]
        flat: dict[str, TensorOrList] = {}
        for number, (place, multiple) in enumerate(zip(places, multiples)):
            for name, given in _checked_tensors(op_defs[place], tensors[place], shapes[place], x.device):
                argument = _describe(f"{number}.{name}", given, DYNAMIC_ROWS * multiple if name in _PER_ROW else None)
                twins = (other for other, each in flat.items() if each is given and name == "splits")
                arguments.append(argument._replace(same_as=next(twins, None)))
                flat[argument.name] = given
        # A traced graph passes plain tensors on, as their gradients are plain too.
        is_plain = is_in_graph or len(group_ops) < len(places) or any(map(is_multi_dim_norm, op_defs[stop:][:1]))
        takes_encoded_gradient = start == 0 and not is_in_graph and _takes_encoded_gradient(x)
        signature = Signature(group_ops, settings, tuple(arguments), not is_plain, takes_encoded_gradient)
        output, encoding = trace(signature).output, trace(signature).encoding
        planned.append(PlannedGroup(signature, flat, matrix, shapes[stop], matrix[0] // multiples[0], start))
        wants_gradient = any(argument.wants_gradient for argument in arguments)
        x_argument = Argument("input", (), output.dtype.name, wants_gradient, encoding=encoding)
    return planned


def _takes_encoded_gradient(x: Tensor) -> bool:
    """True if the gradient of `x` may be a quantised tensor: it goes straight to the caller, and to no parameter.

    A parameter's gradient is added up, clipped and copied into an optimiser's state, each of which would round it
    again. The backward pass of a view would leave a view as some leaf's `grad`, and that refuses writes. The leaves
    of a reentrant checkpoint only stand for other tensors.
    """
    return x.is_leaf and not isinstance(x, torch.nn.Parameter) and not this_thread().has_nested_backward


@functools.lru_cache(maxsize=512)
def _fusion_groups(op_defs: tuple[OpDef, ...]) -> tuple[range, ...]:
    return fuse(op_defs).fusion_groups


def _specialize(x: Fields) -> Fields:
    """Turns the symbolic numbers that Dynamo may have made of an op's settings back into plain ones."""
    value: Any = x
    if isinstance(x, tuple):
        value = getattr(x, "_make", tuple)(map(_specialize, x))
    elif isinstance(x, torch.SymInt | torch.SymFloat):
        value = int(x) if isinstance(x, torch.SymInt) else float(x)
    result: Fields = value
    return result


def _describe(name: str, given: TensorOrList, rows: int | None = None) -> Argument:
    """`rows` stands for the first dim of a tensor that has an entry for each row."""
    first, parts = (given, [given]) if isinstance(given, Tensor) else (given[0], given)
    shape = (
        () if name == "input" else tuple(map(int, first.shape)) if rows is None else (rows, *map(int, first.shape[1:]))
    )
    return Argument(
        name,
        shape if parts is not given else (len(parts), *shape),
        DataType.from_torch(first.dtype).name,
        wants_gradient=first.requires_grad and torch.is_grad_enabled(),
        is_listed=parts is given,
        encoding=first.encoding if isinstance(first, QuantizedTensor) else None,
    )


def _checked_tensors(
    op_def: OpDef, op_tensors: OpTensors, shape: Shape, device: torch.device
) -> Iterator[tuple[str, TensorOrList]]:
    """Checks an op's tensors, and yields each in the form that a pass reads. `shape` is that of the op's input."""
    for name, given in op_tensors.items():
        if name == "splits":
            assert isinstance(op_def, Linear)
            given = _checked_splits(op_def, given, math.prod(shape[:-1]), device)
        elif name in _PER_ROW:
            given = _checked_per_row(op_def, given, shape)
        if isinstance(given, Tensor) and not (name == "weight" and _reads_quantized(op_def, given)):
            given = as_plain(given)
        first = given if isinstance(given, Tensor) else given[0]
        if first.device != device:
            raise ValueError(f"the {name} of {op_def.name} is on {first.device}, but the input is on {device}")
        if name not in ("splits", "key") and first.dtype not in FLOATS:
            raise ValueError(f"the {name} of {op_def.name} must be FP32, FP16 or BF16, but is {first.dtype}")
        if not isinstance(given, Tensor) and len({_attributes(each) for each in given}) > 1:
            raise ValueError(f"{op_def.name} needs each group's {name} alike in shape, dtype, device and requires_grad")
        yield name, given


def _reads_quantized(op_def: OpDef, weight: Tensor) -> bool:
    """True if the weight is quantised in a form that the op's matmul reads directly."""
    if not isinstance(op_def, Linear) or not isinstance(weight, QuantizedTensor):
        return False
    return weight.encoding.is_stack == bool(op_def.groups)


def _attributes(x: Tensor) -> tuple[object, ...]:
    return tuple(map(int, x.shape)), x.dtype, x.device, x.requires_grad, getattr(x, "encoding", None)


def _checked_per_row(op_def: OpDef, x: object, shape: Shape) -> Tensor:
    """Checks that an extra input has the input's leading dims, and flattens them into one."""
    outer, is_addend = shape[:-1], isinstance(op_def, Add)
    what, rank = ("addend", len(shape)) if is_addend else ("scales", len(outer))
    if not isinstance(x, Tensor) or x.dim() != rank or x.shape[: len(outer)] != outer:
        given = list(x.shape) if isinstance(x, Tensor) else f"a {type(x).__name__}"
        raise ValueError(f"{op_def.name} needs its {what} for each of {list(outer)} rows, but got {given}")
    return x.reshape(math.prod(outer), *[math.prod(x.shape[len(outer) :])] * is_addend)


def _checked_splits(op_def: Linear, sizes: object, rows: int, device: torch.device) -> Tensor:
    """Checks the split sizes, and their values too if they are on the host. The forward pass checks any others."""
    if not isinstance(sizes, Tensor) or sizes.dtype not in _INTEGERS or sizes.shape != (op_def.groups,):
        given = f"{sizes.dtype} of shape {list(sizes.shape)}" if isinstance(sizes, Tensor) else type(sizes).__name__
        raise ValueError(
            f"{op_def.name} needs an int32 or int64 tensor of {op_def.groups} split sizes, but got {given}"
        )
    if sizes.is_cpu and not is_traced(sizes) and (min(counts := sizes.tolist()) < 0 or sum(counts) != rows):
        raise ValueError(
            f"the split sizes of {op_def.name} must not be negative, and must add up to its input's {rows} rows, "
            f"but they are {counts}"
        )
    return sizes.to(device) if sizes.is_cpu else sizes
