"""Runs a sequence of ops under autograd, with one autograd function for each fusion group."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fusion.backends.torch_internals import assert_on_device
from fusion.ir import DataType
from fusion.nn.fusion_groups import BACKWARD, FORWARD, FusionGroup, trace
from fusion.nn.launching import TensorOrList, launch
from fusion.nn.op_defs import OpDef
from fusion.nn.planning import OpTensors, PlannedGroup, plan
from fusion.nn.quantized import QuantizedTensor, as_plain, with_arrays
from fusion.nn.rules import is_multi_dim_norm
from fusion.nn.signatures import Signature
from fusion.nn.tape import GRADIENT, MAIN_GRADS, Settings

MUTABLE = (f".{GRADIENT}.scale", f".{GRADIENT}.amax", *(f".{target}" for target in MAIN_GRADS))
"""The suffixes of the arguments that may change between the passes, so autograd must not check their versions."""


class DelayedGradient:
    """A weight's gradient that has not been computed yet. It holds its operands, which autograd no longer watches."""

    def __init__(self, signature: Signature, pass_name: str, rows: int, tensors: Mapping[str, TensorOrList]) -> None:
        self._signature, self._pass_name, self._rows, self._tensors = signature, pass_name, rows, tensors
        operands = (x for name, given in tensors.items() if not name.endswith(MUTABLE) for x in parts_of(given))
        self._versions = [(x, x._version) for x in operands if not x.is_inference()]

    @property
    def is_stale(self) -> bool:
        """True if an operand has been changed in place since the backward pass."""
        return any(x._version != version for x, version in self._versions)

    @torch.no_grad()
    def compute(self) -> Tensor | None:
        """Returns the gradient, or None if it went into `main_grad`."""
        return launch(self._signature, self._pass_name, self._rows, dict(self._tensors)).get(f"{self._pass_name}.grad")


@dataclass
class Hooks:
    """What the backward pass does for the modules, beyond returning gradients. None of it can be traced."""

    after_backward: Callable[[], None] = lambda: None
    delay_wgrad: Mapping[int, Callable[[DelayedGradient], None]] = field(default_factory=dict)
    """The function that queues a delayed weight gradient, by the op's position in the sequence."""


def run(
    op_defs: Sequence[OpDef],
    tensors: Sequence[OpTensors],
    settings: Settings,
    x: Tensor,
    dummy_wgrads: Sequence[int] = (),
    hooks: Hooks | None = None,
) -> Tensor:
    """Runs the ops on `x`.

    `dummy_wgrads` are the positions of the ops whose weight gets zeros from autograd, while its real gradient goes into
    `main_grad`.
    """
    if not isinstance(x, QuantizedTensor) or x.encoding.is_stack or is_multi_dim_norm(op_defs[0]):
        x = as_plain(x)
    for planned in plan(op_defs, tensors, settings, x):
        given = {"input": _reshaped(x, planned.input_shape), **planned.tensors}
        call = _GroupCall(
            planned, given, [f"{place - planned.start}.weight" for place in dummy_wgrads], hooks or Hooks()
        )
        inputs = [each for name in call.differentiated for each in parts_of(given[name])]
        y = _Function.apply(call, *inputs) if inputs else call.forward()  # type: ignore[no-untyped-call]
        x = _reshaped(y, planned.output_shape)
    return x


def _reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.dim() == len(shape) == 2 and x.shape[1] == shape[1] else x.reshape(shape)


def parts_of(x: TensorOrList) -> Sequence[Tensor]:
    return [x] if isinstance(x, Tensor) else x


def _arrays_of(name: str, results: Mapping[str, TensorOrList]) -> list[Tensor]:
    """The arrays of the quantised result that has this name."""
    return [x for key, x in results.items() if key.startswith(f"{name}#") and isinstance(x, Tensor)]


class _GroupCall:
    """One call of a fusion group, from its forward pass to its backward pass."""

    def __init__(
        self, planned: PlannedGroup, given: Mapping[str, TensorOrList], dummy_wgrads: Sequence[str], hooks: Hooks
    ) -> None:
        self.signature: Signature = planned.signature
        self.fusion_group: FusionGroup = trace(self.signature)
        self.rows, self.dummy_wgrads, self.hooks, self.start = planned.rows, dummy_wgrads, hooks, planned.start
        self.input_shape, self.output_shape = planned.input_shape, planned.output_shape
        self.tensors = with_arrays(given)
        self.differentiated = {x.name: x for x in self.signature.arguments if x.wants_gradient}

    def forward(self) -> Tensor:
        results = launch(self.signature, FORWARD, self.rows, dict(self.tensors))
        for name, rule in self.fusion_group.checks.items():
            assert_on_device(results.pop(name), rule)
        self.tensors |= results
        if self.fusion_group.encoding is None:
            return results["output"]
        output = self.fusion_group.output
        shape = math.prod(self.output_shape[:-1]), output.shape[1].value
        return QuantizedTensor(
            _arrays_of("output", results), self.fusion_group.encoding, shape, output.dtype.torch_dtype
        )

    def for_backward(self) -> dict[str, TensorOrList]:
        """Returns the tensors to save for the backward pass, and keeps only the `MUTABLE` ones.

        Autograd is then the only holder of the saved tensors, so it can check their versions and free them.
        """
        later = (pass_graph for name, pass_graph in self.fusion_group.passes.items() if name != FORWARD)
        names = (
            name for pass_graph in later for name in (*pass_graph.reads, *pass_graph.writes) if name in self.tensors
        )
        needed = {name: self.tensors[name] for name in names}
        self.tensors = {name: needed.pop(name) for name in list(needed) if name.endswith(MUTABLE)}
        return needed

    def backward(self, tensors: dict[str, TensorOrList], gradient: Tensor) -> list[Tensor | None]:
        """`tensors` has the saved tensors. Those that no delayed gradient needs are freed as the pass goes."""
        tensors |= {**self.tensors, "output.grad": gradient}
        delayed = (each for name, each in self.fusion_group.passes.items() if name in self.differentiated)
        held = {name: tensors[name] for each in delayed for name in each.reads if name in tensors}
        if self.fusion_group.passes[BACKWARD].graph.outputs:
            tensors |= launch(self.signature, BACKWARD, self.rows, tensors) | held
        gradients: list[Tensor | None] = []
        for name, argument in self.differentiated.items():
            if pass_graph := self.fusion_group.passes.get(name):
                kept = {each: tensors[each] for each in (*pass_graph.reads, *pass_graph.writes)}
                self.hooks.delay_wgrad[self.start + int(name.partition(".")[0])](
                    DelayedGradient(self.signature, name, self.rows, kept)
                )
            result, dtype = tensors.get(f"{name}.grad"), DataType[argument.dtype].torch_dtype
            if name == "input" and (encoding := self.fusion_group.gradient_encoding):
                result = QuantizedTensor(_arrays_of("input.grad", tensors), encoding, self.input_shape, dtype)
            if result is None and name in self.dummy_wgrads:
                result = gradient.new_zeros((), dtype=dtype).expand(argument.shape)
            assert result is None or isinstance(result, Tensor)
            count = argument.shape[0] if argument.is_listed else 1
            gradients += [result] * count if result is None or not argument.is_listed else result.unbind()
        self.hooks.after_backward()
        return gradients


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _GroupCall, *_: Tensor) -> Tensor:
        output, saved = call.forward(), call.for_backward()
        ctx.call, ctx.counts = call, {name: None if isinstance(x, Tensor) else len(x) for name, x in saved.items()}
        ctx.save_for_backward(*(each for x in saved.values() for each in parts_of(x)))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.call.backward(_taken_from(ctx), as_plain(gradient))


def _taken_from(ctx: Any) -> dict[str, TensorOrList]:
    """The saved tensors by name. Autograd lets go of them, unless the graph is retained."""
    rest = iter(ctx.saved_tensors)
    ctx.maybe_clear_saved_tensors()
    counts = ctx.counts.items()
    return {name: next(rest) if count is None else [next(rest) for _ in range(count)] for name, count in counts}
