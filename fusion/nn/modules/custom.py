"""Runs an operation whose forward and backward pass a user has written, as one autograd function."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fusion.nn.internals import as_function_result, with_side_effects
from fusion.nn.quantized import as_plain


class OperationContext:
    """What an operation's forward pass leaves for its backward pass: the saved tensors, and any attributes."""

    def __init__(self, requires_grad: bool = True) -> None:
        self.requires_grad = requires_grad
        """False if no backward pass can follow."""
        self.saved_tensors: tuple[Tensor | None, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors


class _BackwardContext:
    """A forward pass's context, with the saved tensors that autograd has kept for it.

    Dynamo lets a backward pass change no object of the forward pass, and that of torch 2.11 cannot copy one.
    """

    def __init__(self, context: OperationContext, saved_tensors: tuple[Tensor | None, ...]) -> None:
        self._context, self.saved_tensors = context, saved_tensors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


def run_custom(op: Any, x: Tensor, *extra_inputs: Tensor, **options: Any) -> Any:
    """Runs a user's `BasicOperation`. With extra outputs, it returns `(output, *extra_outputs)`."""
    if op.awaits_first_forward:
        op.pre_first_fuser_forward()
        with_side_effects(setattr, op, "awaits_first_forward", False)
    inputs = [as_plain(each) for each in (x, *extra_inputs)] + list(op.parameters())
    requires_grad = torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in inputs)
    op.pre_fuser_forward(requires_grad=requires_grad)
    outputs = _Custom.apply(op, options, requires_grad, *inputs)  # type: ignore[no-untyped-call]
    return outputs if op.num_extra_outputs else outputs[0]


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Any, options: dict[str, Any], requires_grad: bool, *inputs: Tensor) -> Any:
        context = OperationContext(requires_grad)
        y, extra_outputs = op.fuser_forward(
            [context],
            inputs[0],
            basic_op_extra_inputs=[inputs[1 : 1 + op.num_extra_inputs]],
            prev_op_grad_output_quantizer=None,
            next_op_input_quantizer=None,
            basic_op_kwargs=[options],
        )
        ctx.save_for_backward(*context.saved_tensors)
        context.saved_tensors = ()
        ctx.op, ctx.context, ctx.parameter_count = op, context, len(inputs) - 1 - op.num_extra_inputs
        outputs = y, *_counted(op, "extra outputs", extra_outputs[0], op.num_extra_outputs)
        return tuple(None if each is None else as_function_result(each) for each in outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        op, context = ctx.op, _BackwardContext(ctx.context, ctx.saved_tensors)
        plain = tuple(as_plain(each) for each in gradients)
        dx, of_parameters, of_extras = op.fuser_backward([context], plain[0], basic_op_grad_extra_outputs=[plain[1:]])
        of_extras = _counted(op, "gradients of extra inputs", of_extras[0], op.num_extra_inputs)
        of_parameters = _counted(op, "gradients of parameters", of_parameters[0], ctx.parameter_count)
        return None, None, None, dx, *of_extras, *of_parameters


def _counted(op: Any, what: str, tensors: Iterable[Tensor | None] | None, count: int) -> list[Tensor | None]:
    """The tensors that an operation has returned, which must be `count`. None stands for that many Nones."""
    found: list[Tensor | None] = [None] * count if tensors is None else list(tensors)
    if len(found) != count:
        raise RuntimeError(f"{type(op).__name__} must return {count} {what}, but returned {len(found)}")
    return found
