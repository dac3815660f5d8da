"""Stand-ins for the functions that torch decomposes wrongly before a back end can see them.

Their decompositions run ahead of autograd, whatever table tracing is given. So they are replaced in Dynamo's graph.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fusion.frontend.dynamo.internals import is_plain_example
from fusion.frontend.dynamo.ops.checks import require
from fusion.frontend.dynamo.tracing.resampling import interpolate


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """`F.one_hot` with a check that fuses. Torch's decomposition has none, or one that takes kernels of its own."""
    if tensor.dtype is not torch.int64 or num_classes <= 0 or tensor.numel() == 0:
        return F.one_hot(tensor, num_classes)
    classes: torch.Tensor = require(tensor, (tensor >= 0) & (tensor < num_classes), "one_hot: a class is out of range")
    return (classes.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long().contiguous()


def _multilabel_margin_loss(
    input: torch.Tensor, target: torch.Tensor, size_average: Any = None, reduce: Any = None, reduction: str = "mean"
) -> torch.Tensor:
    """Torch's decomposition takes each place after the -1 that ends a row's labels for one more label, of class 0."""
    if input.numel() == 0 or input.dim() == 0:
        return F.multilabel_margin_loss(input, target, size_average, reduce, reduction)
    classes = input.size(-1)
    if target.is_cpu:  # A CPU checks those places too.
        target = require(target, (target >= -1) & (target < classes), "argument 'target' is out of range")
    x, is_label = input.to(torch.promote_types(input.dtype, torch.float32)), (target < 0).cumsum(-1) == 0
    labels, counts = target.where(is_label, 0).unsqueeze(-1), is_label.unsqueeze(-1)
    is_other = ~((labels == torch.arange(classes, device=x.device)) & counts).any(-2, keepdim=True)
    margins = (1 - x.unsqueeze(-1).gather(-2, labels) + x.unsqueeze(-2)).relu()
    losses = margins.where(counts & is_other, 0).sum((-2, -1)) / classes
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    return (losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()).to(input.dtype)


def _softshrink(input: torch.Tensor, lambd: float = 0.5) -> torch.Tensor:
    """Torch's decomposition multiplies by a mask, so an infinite gradient becomes NaN where eager gives zero."""
    shrunk = F.softshrink(input.detach(), lambd)
    return (
        torch.where(input.abs() <= lambd, shrunk, input - input.detach().sign() * lambd)
        if input.requires_grad
        else shrunk
    )


def _upsample_bilinear(input: torch.Tensor, size: Any = None, scale_factor: Any = None) -> torch.Tensor:
    return interpolate(input, size, scale_factor, "bilinear", align_corners=True)


_STAND_INS: dict[Any, Callable[..., torch.Tensor]] = {
    F.one_hot: _one_hot,
    F.softshrink: _softshrink,
    F.multilabel_margin_loss: _multilabel_margin_loss,
    F.interpolate: interpolate,
    F.upsample: interpolate,
    F.upsample_nearest: interpolate,
    F.upsample_bilinear: _upsample_bilinear,
}


def replace_functions(module: fx.GraphModule) -> None:
    """Puts the stand-ins into Dynamo's graph and its bodies, except for tensor subclasses and under `vmap`.

    Those would not know the custom ops that the stand-ins use.
    """
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            calls = [node for node in each.graph.nodes if node.op == "call_function" and node.target in _STAND_INS]
            for node in calls:
                if is_plain_example(node.meta.get("example_value")):
                    node.target = _STAND_INS[node.target]
            if calls:
                each.recompile()
