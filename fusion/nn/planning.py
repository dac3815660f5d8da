"""Checks a run of steps against its tensors, and gives each window its form, all before anything is launched."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from fusion.frontend.inlining import is_traced
from fusion.ir import DataType
from fusion.nn.forms import ANY, Argument, Form
from fusion.nn.fusion_groups import trace
from fusion.nn.launching import Given
from fusion.nn.op_defs import Add, Glu, Norm, Product, Step
from fusion.nn.quantized import QuantizedTensor, as_plain, is_symbolic
from fusion.nn.rules import fuse, spans_dims
from fusion.nn.tape import Settings

Own: TypeAlias = Mapping[str, Given]
"""A step's tensors, by its names for them."""
Fields = TypeVar("Fields")

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_INTEGERS = (torch.int32, torch.int64)


class Planned(NamedTuple):
    form: Form
    tensors: dict[str, Given]
    """All its arguments but the input. Those with something for each row have their leading dims flattened."""
    given: tuple[int, ...]
    """The shape of the input as a matrix."""
    shape: tuple[int, ...]
    """That of the result."""


def plan(steps: Sequence[Step], tensors: Sequence[Own], settings: Settings, x: Tensor) -> list[Planned]:
    if not isinstance(x, Tensor) or x.dtype not in FLOATS or x.dim() == 0:
        found = f"a {x.dim()}-d tensor of {x.dtype}" if isinstance(x, Tensor) else f"of type {type(x).__name__}"
        raise ValueError(f"{steps[0].name} takes an FP32, FP16 or BF16 tensor with features, but its input is {found}")
    if is_in_graph := is_symbolic(x):
        steps, settings = _specialized(tuple(steps)), _specialized(settings)
    planned, shape = [], tuple(x.shape)
    current = _described("input", x)
    for window in _fused(tuple(steps)):
        first = steps[window[0]]
        inner = _inner_dims(first, shape)
        outer, matrix = shape[:-inner], (math.prod(shape[:-inner]), int(math.prod(shape[-inner:])))
        arguments = [current._replace(shape=(ANY, matrix[1]))]
        flat: dict[str, Given] = {}
        for number, place in enumerate(window):
            for name, given in _checked(steps[place], tensors[place], outer, x.device):
                argument = _described(f"{number}.{name}", given, has_rows=name in ("probs", "addend"))
                twins = (other for other, each in flat.items() if each is given and name == "splits")
                arguments.append(argument._replace(same_as=next(twins, None)))
                flat[argument.name] = given
        # A traced graph passes plain tensors on, as their gradients are plain too.
        is_plain = is_in_graph or inner > 1 or any(map(spans_dims, steps[window.stop :][:1]))
        form = Form(tuple(steps[window.start : window.stop]), settings, tuple(arguments), not is_plain)
        output, encoding = trace(form).output, trace(form).encoding
        shape = shape if inner > 1 else (*outer, output.shape[1].value)
        planned.append(Planned(form, flat, matrix, shape))
        wants_gradient = any(argument.wants_gradient for argument in arguments)
        current = Argument("input", (), output.dtype.name, wants_gradient, encoding=encoding)
    return planned


@functools.lru_cache(maxsize=512)
def _fused(steps: tuple[Step, ...]) -> tuple[range, ...]:
    return fuse(steps).windows


def _specialized(x: Fields) -> Fields:
    """Dynamo may have made symbols of an operation's settings."""
    value: Any = x
    if isinstance(x, tuple):
        value = getattr(x, "_make", tuple)(map(_specialized, x))
    elif isinstance(x, torch.SymInt | torch.SymFloat):
        value = int(x) if isinstance(x, torch.SymInt) else float(x)
    result: Fields = value
    return result


def _inner_dims(step: Step, shape: tuple[int, ...]) -> int:
    if not isinstance(step, Norm) or len(step.shape) == 1:
        return 1
    if shape[-len(step.shape) :] != step.shape:
        raise ValueError(f"{step.name} normalises last dims of {list(step.shape)}, but its input is {list(shape)}")
    return len(step.shape)


def _described(name: str, given: Given, *, has_rows: bool = False) -> Argument:
    first, parts = (given, [given]) if isinstance(given, Tensor) else (given[0], given)
    shape = () if name == "input" else (ANY, *map(int, first.shape[1:])) if has_rows else tuple(map(int, first.shape))
    return Argument(
        name,
        shape if parts is not given else (len(parts), *shape),
        DataType.from_torch(first.dtype).name,
        wants_gradient=first.requires_grad and torch.is_grad_enabled(),
        is_listed=parts is given,
        encoding=first.encoding if isinstance(first, QuantizedTensor) else None,
    )


def _checked(step: Step, own: Own, outer: tuple[int, ...], device: torch.device) -> Iterator[tuple[str, Given]]:
    for name, given in own.items():
        if name == "splits":
            assert isinstance(step, Product)
            given = _checked_splits(step, given, math.prod(outer), device)
        elif name in ("probs", "addend"):
            given = _for_each_row(step, given, outer)
        if isinstance(given, Tensor) and not (name == "weight" and _can_read(step, given)):
            given = as_plain(given)
        first = given if isinstance(given, Tensor) else given[0]
        if first.device != device:
            raise ValueError(f"the {name} of {step.name} is on {first.device}, but the input is on {device}")
        if name != "splits" and first.dtype not in FLOATS:
            raise ValueError(f"the {name} of {step.name} must be FP32, FP16 or BF16, but is {first.dtype}")
        if not isinstance(given, Tensor) and len({_kind(each) for each in given}) > 1:
            raise ValueError(f"{step.name} needs each group's {name} alike in shape, dtype, device and requires_grad")
        yield name, given


def _can_read(step: Step, weight: Tensor) -> bool:
    """Whether the weight is quantised, in a form that the step's product reads as it is."""
    if not isinstance(step, Product) or not isinstance(weight, QuantizedTensor):
        return False
    return weight.encoding.is_stack == bool(step.groups)


def _kind(x: Tensor) -> tuple[object, ...]:
    return tuple(map(int, x.shape)), x.dtype, x.device, x.requires_grad, getattr(x, "encoding", None)


def _for_each_row(step: Step, x: object, outer: tuple[int, ...]) -> Tensor:
    what, rank = ("addend", len(outer) + 1) if isinstance(step, Add) else ("scales", len(outer))
    assert isinstance(step, Add | Glu | Product)
    if not isinstance(x, Tensor) or x.dim() != rank or x.shape[: len(outer)] != outer:
        given = list(x.shape) if isinstance(x, Tensor) else f"a {type(x).__name__}"
        raise ValueError(f"{step.name} needs its {what} for each of {list(outer)} rows, but got {given}")
    return x.reshape(math.prod(outer), *x.shape[len(outer) :])


def _checked_splits(step: Product, sizes: object, rows: int, device: torch.device) -> Tensor:
    """The host tests the values that it holds. A window tests any others on their device."""
    if not isinstance(sizes, Tensor) or sizes.dtype not in _INTEGERS or sizes.shape != (step.groups,):
        given = f"{sizes.dtype} of shape {list(sizes.shape)}" if isinstance(sizes, Tensor) else type(sizes).__name__
        raise ValueError(f"{step.name} needs an int32 or int64 tensor of {step.groups} split sizes, but got {given}")
    if sizes.is_cpu and not is_traced(sizes) and (min(counts := sizes.tolist()) < 0 or sum(counts) != rows):
        raise ValueError(
            f"the split sizes of {step.name} must not be negative, and must add up to its input's {rows} rows, "
            f"but they are {counts}"
        )
    return sizes.to(device) if sizes.is_cpu else sizes
