"""Normalisations, forward and backward."""

from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.families.base import EPS, Builder, Family, Handle, randn, wide


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + EPS) * weight


def define_rms_norm(b: Builder, x: Handle, weight: Handle) -> Handle:
    ops = b.ops
    rstd = ops.rsqrt(ops.add(b.row_mean(ops.mul(x, x), x.size(1)), EPS))
    return ops.mul(ops.mul(x, rstd), b.per_column(weight))


class RmsNorm(Family):
    name = "rms_norm"

    def inputs(self, rows: int, width: int) -> list[Tensor]:
        return [randn(rows, width), randn(width)]

    def formula(self, x: Tensor, weight: Tensor) -> list[Tensor]:
        return [rms_norm(wide(x), wide(weight)).to(x.dtype)]

    def define(self, b: Builder, x: Handle, weight: Handle) -> list[Handle]:
        return [b.narrow(define_rms_norm(b, b.wide(x), b.wide(weight)))]

    def liger(self, x: Tensor, weight: Tensor) -> list[Tensor]:
        from liger_kernel.ops.rms_norm import rms_norm_forward

        # "gemma" is Liger's name for computing wholly in FP32.
        return [rms_norm_forward(x, weight, EPS, offset=0.0, casting_mode="gemma", row_mode=None)[0]]


class RmsNormBackward(Family):
    name = "rms_norm_bwd"
    bytes_per_element = 6

    def inputs(self, rows: int, width: int) -> list[Tensor]:
        x = randn(rows, width)
        # A gradient that follows x keeps the row means from vanishing, so the check sees them.
        return [randn(rows, width) + x, x, randn(width), torch.rsqrt(x.float().square().mean(-1) + EPS)]

    def formula(self, grad: Tensor, x: Tensor, weight: Tensor, rstd: Tensor) -> list[Tensor]:
        grad, rstd = wide(grad), rstd[:, None]
        normal, scaled = wide(x) * rstd, grad * wide(weight)
        dx = (scaled - normal * (scaled * normal).mean(-1, keepdim=True)) * rstd
        return [dx.to(x.dtype), (grad * normal).sum(0).to(x.dtype)]

    def define(self, b: Builder, grad: Handle, x: Handle, weight: Handle, rstd: Handle) -> list[Handle]:
        ops = b.ops
        grad, rstd = b.wide(grad), b.per_row(rstd)
        normal, scaled = ops.mul(b.wide(x), rstd), ops.mul(grad, b.per_column(b.wide(weight)))
        projection = ops.mul(normal, b.row_mean(ops.mul(scaled, normal), x.size(1)))
        dx = ops.mul(ops.sub(scaled, projection), rstd)
        return [b.narrow(dx), b.narrow(ops.sum(ops.mul(grad, normal), [0]))]

    def liger(self, grad: Tensor, x: Tensor, weight: Tensor, rstd: Tensor) -> list[Tensor]:
        from liger_kernel.ops.rms_norm import _str_to_casting_mode, rms_norm_backward
        from liger_kernel.ops.utils import calculate_settings

        block, warps = calculate_settings(x.shape[1])
        mode = _str_to_casting_mode["gemma"]
        return list(rms_norm_backward(grad, x, weight, rstd, 0.0, mode, block, warps, in_place=False, row_mode=None))


class LayerNorm(Family):
    name = "layer_norm"

    def inputs(self, rows: int, width: int) -> list[Tensor]:
        return [randn(rows, width) + 1, randn(width), randn(width)]

    def formula(self, x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
        values = wide(x)
        variance, mean = torch.var_mean(values, -1, correction=0, keepdim=True)
        return [((values - mean) * torch.rsqrt(variance + EPS) * wide(weight) + wide(bias)).to(x.dtype)]

    def define(self, b: Builder, x: Handle, weight: Handle, bias: Handle) -> list[Handle]:
        ops = b.ops
        x = b.wide(x)
        variance, mean = ops.var_mean(x, [1], correction=0, keepdim=True)
        normal = ops.mul(ops.sub(x, mean), ops.rsqrt(ops.add(variance, EPS)))
        return [b.narrow(ops.add(ops.mul(normal, b.per_column(b.wide(weight))), b.per_column(b.wide(bias))))]

    def liger(self, x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
        from liger_kernel.ops.layer_norm import layer_norm_forward

        return [layer_norm_forward(x, weight, bias, EPS)[0]]


class LayerNormBackward(Family):
    name = "layer_norm_bwd"
    bytes_per_element = 6

    def inputs(self, rows: int, width: int) -> list[Tensor]:
        x = randn(rows, width) + 1
        variance, mean = torch.var_mean(x.float(), -1, correction=0)
        return [randn(rows, width) + x, x, randn(width) + 1, mean, torch.rsqrt(variance + EPS)]

    def formula(self, grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor) -> list[Tensor]:
        grad, rstd = wide(grad), rstd[:, None]
        normal, scaled = (wide(x) - mean[:, None]) * rstd, grad * wide(weight)
        dx = (scaled - scaled.mean(-1, keepdim=True) - normal * (scaled * normal).mean(-1, keepdim=True)) * rstd
        return [dx.to(x.dtype), (grad * normal).sum(0).to(x.dtype), grad.sum(0).to(x.dtype)]

    def define(self, b: Builder, grad: Handle, x: Handle, weight: Handle, mean: Handle, rstd: Handle) -> list[Handle]:
        ops, width = b.ops, x.size(1)
        grad, rstd = b.wide(grad), b.per_row(rstd)
        normal = ops.mul(ops.sub(b.wide(x), b.per_row(mean)), rstd)
        scaled = ops.mul(grad, b.per_column(b.wide(weight)))
        projection = ops.mul(normal, b.row_mean(ops.mul(scaled, normal), width))
        dx = ops.mul(ops.sub(ops.sub(scaled, b.row_mean(scaled, width)), projection), rstd)
        return [b.narrow(dx), b.narrow(ops.sum(ops.mul(grad, normal), [0])), b.narrow(ops.sum(grad, [0]))]

    def liger(self, grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor) -> list[Tensor]:
        from liger_kernel.ops.layer_norm import layer_norm_backward

        # Liger reads only the dtype of the bias, so the weight stands in for it.
        return list(layer_norm_backward(grad, x, weight, weight, mean, rstd))


class BatchNorm(Family):
    """The training forward pass, which also returns the statistics that the backward pass needs."""

    def __init__(self, channels_last: bool) -> None:
        self.channels_last = channels_last
        self.name = "batch_norm_nhwc" if channels_last else "batch_norm_nchw"

    def inputs(self, batch: int, channels: int, height: int, width: int) -> list[Tensor]:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        x = randn(batch, channels, height, width) + randn(channels, 1, 1)
        return [x.contiguous(memory_format=layout), randn(channels), randn(channels)]

    def formula(self, x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
        values = wide(x)
        variance, mean = torch.var_mean(values, (0, 2, 3), correction=0)
        rstd = torch.rsqrt(variance + EPS)
        normal = (values - mean[:, None, None]) * rstd[:, None, None]
        return [(normal * wide(weight)[:, None, None] + wide(bias)[:, None, None]).to(x.dtype), mean, rstd]

    def define(self, b: Builder, x: Handle, weight: Handle, bias: Handle) -> list[Handle]:
        ops = b.ops

        def per_channel(vector: Handle) -> Handle:
            return ops.broadcast(vector, [True, False, True, True])

        x = b.wide(x)
        variance, mean = ops.var_mean(x, [0, 2, 3], correction=0)
        rstd = ops.rsqrt(ops.add(variance, EPS))
        normal = ops.mul(ops.sub(x, per_channel(mean)), per_channel(rstd))
        y = b.narrow(ops.add(ops.mul(normal, per_channel(b.wide(weight))), per_channel(b.wide(bias))))
        return [ops.stride_order(y, [3, 0, 2, 1]) if self.channels_last else y, mean, rstd]

    def floor_bytes(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> int:
        # The input cannot stay on the chip while its statistics are gathered, so it is read twice.
        return super().floor_bytes(inputs, results) + inputs[0].nbytes
