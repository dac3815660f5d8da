"""Converts FP4 and complex arguments to the real tensors that stand for them in the IR, and results back."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch

from fusion.frontend.builder.fp4 import FP4
from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.recording import Recording
from fusion.ir import DataType, Kind


def _is_packed(dtype: DataType) -> bool:
    return dtype is FP4 or dtype.kind is Kind.COMPLEX


class Packing:
    """The conversions of one program. FP4 tensors are viewed as bytes, and complex ones as pairs of reals.

    A complex number that is passed by value is two arguments: its imaginary part comes after all the declared ones.
    """

    def __init__(self, recording: Recording) -> None:
        self._count, self._written = len(recording.inputs), set(recording.written)
        self._inputs = {position: x for position, x in enumerate(recording.inputs) if _is_packed(x._dtype)}
        self._results = [x._dtype for x in recording.returned]

    @staticmethod
    def is_needed(recording: Recording) -> bool:
        return any(_is_packed(x._dtype) for x in (*recording.inputs, *recording.returned))

    def arguments(self, given: Sequence[Any]) -> list[Any]:
        if len(given) != self._count:
            raise RuntimeError(f"the definition has {self._count} inputs, but {len(given)} were given")
        arguments = list(given)
        for position, declared in self._inputs.items():
            x = _checked(f"input {position}", declared, given[position])
            if declared._dtype is FP4:
                arguments[position] = x.view(torch.uint8)
            elif declared._is_split:
                arguments[position] = x.real
                arguments.append(x.imag)
            elif x.is_conj() and position in self._written:
                raise RuntimeError(f"input {position} is written in place, so it cannot be a conjugate view")
            else:
                arguments[position] = torch.view_as_real(x.detach().resolve_conj())
        return arguments

    def results(self, results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [
            x.view(FP4.torch_dtype) if dtype is FP4 else torch.view_as_complex(x) if _is_packed(dtype) else x
            for x, dtype in zip(results, self._results, strict=True)
        ]


def _checked(name: str, declared: Val, x: Any) -> Any:
    """Checks an argument before it is converted, so that an error names the declared type and not its stand-in."""
    if not isinstance(declared, TensorView):
        if isinstance(x, numbers.Real) or not isinstance(x, numbers.Complex):
            raise RuntimeError(
                f"{name} is a {type(x).__name__}, but a scalar of type {declared._dtype.name} was declared"
            )
        return x
    if not isinstance(x, torch.Tensor):
        raise RuntimeError(f"{name} is of type {type(x).__name__}, but a tensor was declared")
    if x.dtype != declared._dtype.torch_dtype:
        raise RuntimeError(f"{name} has dtype {x.dtype}, but {declared._dtype.torch_dtype} was declared")
    if x.dim() != declared.ndim:
        raise RuntimeError(f"{name} has rank {x.dim()}, but rank {declared.ndim} was declared")
    return x
