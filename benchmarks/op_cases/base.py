"""A case of the op benchmark: a PyTorch function, and a function that makes its arguments."""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks import races, timing
from benchmarks.results import Record

# The largest RMS difference from eager, as a share of the RMS of eager's result.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
SHRINKING = 256


@dataclass(frozen=True)
class Inputs:
    """Makes random arguments on a device."""

    device: str
    small: bool

    def size(self, size: int) -> int:
        """A size that `--small` shrinks."""
        return max(2, size // SHRINKING) if self.small else size

    def randn(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def randint(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, device=self.device)


@dataclass(frozen=True)
class Op(races.Case):
    """A function under `torch.compile`, checked against eager. Both functions must have a module-level name."""

    title: str
    function: Callable[..., Any]
    inputs: Callable[[Inputs], list[Tensor]]
    differentiated: int = 0
    """How many leading arguments get a gradient. If any does, the last argument is the gradient of the result."""
    small: bool = False
    synchronizes: bool = False
    """Whether the host waits for the device within a call, which is then timed without a CUDA graph."""

    flops = 0

    @property
    def name(self) -> str:
        return self.title + " bwd" * bool(self.differentiated)

    @property
    def is_capturable(self) -> bool:
        return not self.synchronizes

    def shrunk(self) -> "Op":
        return replace(self, small=True)

    def arguments(self, device: str, filled: bool = True) -> list[Tensor]:
        return self.inputs(Inputs(device, self.small))

    def rotated(self, arguments: list[Tensor]) -> list[list[Tensor]]:
        return [arguments] if self.small else timing.input_sets(arguments)

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        return self._run(self.function, [timing.twin(x) for x in arguments])

    def check(self, sample: Sequence[Tensor], reference: Sequence[Tensor]) -> Record:
        for number, (got, wanted) in enumerate(zip(sample, reference, strict=True)):
            if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                return {"error": f"result {number} is {got.dtype} {list(got.shape)}, unlike eager's"}
            if (tolerance := TOLERANCES.get(wanted.real.dtype)) is None:
                if not got.equal(wanted):
                    return {"error": f"result {number} differs from eager's"}
            elif not (error := _norm(got - wanted) / _norm(wanted)) <= tolerance:
                return {"error": f"result {number} differs from eager's by {error:.2g} of its RMS"}
        return {}

    def contender(self, name: str, backend: str | None) -> timing.Run | None:
        function = self.function
        if name != "eager":
            # Several cases may share a code object.
            importlib.import_module("torch._dynamo").config.recompile_limit = 64
            options = {"strict": True, "backend": backend} if name == "fusion" else None
            function = torch.compile(function, backend=name, options=options, fullgraph=True, dynamic=False)
        return functools.partial(self._run, function)

    def _run(self, function: Callable[..., Any], arguments: list[Tensor]) -> list[Tensor]:
        if not self.differentiated:
            return tree_leaves(function(*arguments))
        leaves, (*others, gradient) = arguments[: self.differentiated], arguments[self.differentiated :]
        return races.with_gradients(lambda *given: function(*given, *others), leaves, gradient)


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32))
