"""A Triton kernel as a user would write and call one."""

import torch
import triton
import triton.language as tl

BLOCK = 2048


@triton.jit
def _softsign(source, result, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at, mask=at < count).to(tl.float32)
    tl.store(result + at, x / (1 + tl.abs(x)), mask=at < count)


def between_elementwise_ops(x):
    shifted = 2 * x + 1
    result = torch.empty_like(shifted)
    _softsign[(triton.cdiv(x.numel(), BLOCK),)](shifted, result, x.numel(), BLOCK)
    return result.relu() * 3
