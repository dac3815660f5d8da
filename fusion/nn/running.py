"""Runs steps under autograd, a window at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fusion.backends.torch_internals import assert_on_device
from fusion.ir import DataType
from fusion.nn.forms import Form
from fusion.nn.fusion_groups import BACKWARD, FORWARD, Window, trace
from fusion.nn.launching import Given, launch
from fusion.nn.op_defs import Step
from fusion.nn.planning import Own, Planned, plan
from fusion.nn.quantized import QuantizedTensor, as_plain, with_arrays
from fusion.nn.rules import spans_dims
from fusion.nn.tape import GRADIENT, TARGETS, Settings

CHANGING = (f".{GRADIENT}.scale", f".{GRADIENT}.amax", *(f".{target}" for target in TARGETS))
"""The arguments that are meant to change between the passes."""


class DelayedGradient:
    """A weight's gradient that has not been computed yet. It holds its operands, which autograd no longer watches."""

    def __init__(self, form: Form, stage: str, rows: int, tensors: Mapping[str, Given]) -> None:
        self._form, self._stage, self._rows, self._tensors = form, stage, rows, tensors
        operands = (x for name, given in tensors.items() if not name.endswith(CHANGING) for x in parts_of(given))
        self._versions = [(x, x._version) for x in operands if not x.is_inference()]

    @property
    def is_stale(self) -> bool:
        """True if an operand has been changed in place since the backward pass."""
        return any(x._version != version for x, version in self._versions)

    @torch.no_grad()
    def compute(self) -> Tensor | None:
        """Returns the gradient, or None if it went into `main_grad`."""
        return launch(self._form, self._stage, self._rows, self._tensors).get(f"{self._stage}.grad")


@dataclass
class Hooks:
    """What the backward pass owes to the operations, beyond gradients. None of it can be traced."""

    after_backward: Callable[[], None] = lambda: None
    put_off: Mapping[int, Callable[[DelayedGradient], None]] = field(default_factory=dict)
    """By a step's place in the run, what queues its weight's gradient."""


def run(
    steps: Sequence[Step],
    tensors: Sequence[Own],
    settings: Settings,
    x: Tensor,
    dummies: Sequence[int] = (),
    hooks: Hooks | None = None,
) -> Tensor:
    """`dummies` are the steps whose weight must show autograd some gradient, though the real one goes elsewhere."""
    start = 0
    if not isinstance(x, QuantizedTensor) or x.encoding.is_stack or spans_dims(steps[0]):
        x = as_plain(x)
    for window in plan(steps, tensors, settings, x):
        given = {"input": _reshaped(x, window.given), **window.tensors}
        call = _Call(window, given, [f"{place - start}.weight" for place in dummies], hooks or Hooks(), start)
        inputs = [each for name in call.differentiated for each in parts_of(given[name])]
        y = _Function.apply(call, *inputs) if inputs else call.forward()  # type: ignore[no-untyped-call]
        x = _reshaped(y, window.shape)
        start += len(window.form.steps)
    return x


def _reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.dim() == len(shape) == 2 and x.shape[1] == shape[1] else x.reshape(shape)


def parts_of(x: Given) -> Sequence[Tensor]:
    return [x] if isinstance(x, Tensor) else x


class _Call:
    def __init__(
        self, planned: Planned, given: Mapping[str, Given], dummies: Sequence[str], hooks: Hooks, start: int
    ) -> None:
        self.form: Form = planned.form
        self.window: Window = trace(self.form)
        self.rows, self.dummies, self.hooks, self.start = planned.given[0], dummies, hooks, start
        self.tensors = with_arrays(given)
        self.differentiated = {x.name: x for x in self.form.arguments if x.wants_gradient}

    def forward(self) -> Tensor:
        results = launch(self.form, FORWARD, self.rows, self.tensors)
        for name, rule in self.window.checks.items():
            assert_on_device(results.pop(name), rule)
        self.tensors |= results
        if self.window.encoding is None:
            return results["output"]
        arrays, output = [x for name, x in results.items() if name.startswith("output#")], self.window.output
        return QuantizedTensor(
            arrays, self.window.encoding, (self.rows, output.shape[1].value), output.dtype.torch_dtype
        )

    def for_backward(self) -> dict[str, Given]:
        """Gives up all tensors, so that only autograd holds those that it is to check and to free."""
        later = (stage for name, stage in self.window.stages.items() if name != FORWARD)
        names = (name for stage in later for name in (*stage.reads, *stage.writes) if name in self.tensors)
        needed = {name: self.tensors[name] for name in names}
        self.tensors = {name: needed.pop(name) for name in list(needed) if name.endswith(CHANGING)}
        return needed

    def backward(self, saved: Mapping[str, Given], gradient: Tensor) -> list[Tensor | None]:
        tensors = {**self.tensors, **saved, "output.grad": gradient}
        if self.window.stages[BACKWARD].graph.outputs:
            tensors |= launch(self.form, BACKWARD, self.rows, tensors)
        gradients: list[Tensor | None] = []
        for name, argument in self.differentiated.items():
            if stage := self.window.stages.get(name):
                kept = {each: tensors[each] for each in (*stage.reads, *stage.writes)}
                self.hooks.put_off[self.start + int(name.partition(".")[0])](
                    DelayedGradient(self.form, name, self.rows, kept)
                )
            found = tensors.get(f"{name}.grad")
            if found is None and name in self.dummies:
                found = gradient.new_zeros((), dtype=DataType[argument.dtype].torch_dtype).expand(argument.shape)
            assert found is None or isinstance(found, Tensor)
            count = argument.shape[0] if argument.is_listed else 1
            gradients += [found] * count if found is None or not argument.is_listed else found.unbind()
        self.hooks.after_backward()
        return gradients


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *_: Tensor) -> Tensor:
        output, saved = call.forward(), call.for_backward()
        ctx.call, ctx.counts = call, {name: None if isinstance(x, Tensor) else len(x) for name, x in saved.items()}
        ctx.save_for_backward(*(each for x in saved.values() for each in parts_of(x)))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rest = iter(ctx.saved_tensors)
        saved = {
            name: next(rest) if count is None else [next(rest) for _ in range(count)]
            for name, count in ctx.counts.items()
        }
        return None, *ctx.call.backward(saved, as_plain(gradient))
