"""Programs that end in E4M3 quantisation, with one FP32 scale for each 128 elements of a row."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.families.base import Builder, Family, Handle, randn, wide
from benchmarks.families.norms import define_rms_norm, rms_norm

BLOCK = 128
E4M3_MAX = 448.0
LEAST_AMAX = 1e-4


def quantize(x: Tensor) -> list[Tensor]:
    blocks = x.reshape(x.shape[0], -1, BLOCK)
    scales = blocks.abs().amax(-1).clamp(min=LEAST_AMAX) / E4M3_MAX
    values = (blocks / scales[..., None]).reshape(x.shape)
    return [values if x.dtype == torch.float64 else values.to(torch.float8_e4m3fn), scales]


def define_quantize(b: Builder, x: Handle) -> list[Handle]:
    ops = b.ops
    blocks = ops.reshape(x, [x.size(0), -1, BLOCK])
    scales = ops.div(ops.maximum(ops.max(ops.abs(blocks), [2]), LEAST_AMAX), E4M3_MAX)
    values = ops.reshape(ops.div(blocks, ops.broadcast(scales, [False, False, True])), [x.size(0), x.size(1)])
    return [ops.cast(values, b.types.Float8_e4m3fn), scales]


class SwiGluFp8(Family):
    name = "swiglu_fp8"

    def inputs(self, rows: int, width: int) -> list[Tensor]:
        return [randn(rows, width), randn(rows, width)]

    def formula(self, gate: Tensor, up: Tensor) -> list[Tensor]:
        return quantize(F.silu(wide(gate)) * wide(up))

    def define(self, b: Builder, gate: Handle, up: Handle) -> list[Handle]:
        return define_quantize(b, b.ops.mul(b.ops.silu(b.wide(gate)), b.wide(up)))


class AddRmsNormFp8(Family):
    name = "add_rms_norm_fp8"

    def inputs(self, rows: int, width: int) -> list[Tensor]:
        return [randn(rows, width), randn(rows, width), randn(width)]

    def formula(self, x: Tensor, residual: Tensor, weight: Tensor) -> list[Tensor]:
        total = wide(x) + wide(residual)
        return [total.to(x.dtype), *quantize(rms_norm(total, wide(weight)))]

    def define(self, b: Builder, x: Handle, residual: Handle, weight: Handle) -> list[Handle]:
        total = b.ops.add(b.wide(x), b.wide(residual))
        return [b.narrow(total), *define_quantize(b, define_rms_norm(b, total, b.wide(weight)))]
