"""Formats of quantised weights: random tensors of each, and its dequantisation as a model would write it.

All values are small multiples of powers of two, so 16 bits hold each weight, and FP32 sums their products exactly.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from lowering.programs.matmuls import BF16


class Format(NamedTuple):
    tensors: Callable
    """Gives the tensors of a weight of N rows and K columns."""
    dequantize: Callable
    """Gives the weight in a floating-point type, from that type and those tensors."""


def padded(x):
    """A copy whose rows start at multiples of 16 bytes. The bytes between them are all ones, which in FP8 is NaN."""
    row_bytes = -(-x.size(-1) * x.itemsize // 16) * 16
    memory = torch.full((*x.shape[:-1], row_bytes), 255, dtype=torch.uint8).view(x.dtype)
    return memory[..., : x.size(-1)].copy_(x)


def codes(n, columns, dtype):
    limits = torch.iinfo(dtype)
    return padded(torch.randint(limits.min, limits.max + 1, (n, columns), dtype=dtype))


def scales(*shape):
    return 2.0 ** torch.randint(-6, -3, shape)


def _float8(dtype):
    return lambda n, k: [padded((torch.randint(-7, 8, (n, k)) / 4).to(dtype)), scales(n, 1)]


def _row_scaled(dtype, w, scale):
    return w.to(dtype) * scale.to(dtype)


def _in_groups(dtype, q, scale, zero=None):
    """`q` has the codes of each row in order, in any shape."""
    groups = q.reshape(*scale.shape, -1).to(dtype)
    centred = groups if zero is None else groups - zero[..., None].to(dtype)
    return (centred * scale[..., None].to(dtype)).flatten(1)


def _int4(dtype, group):
    def tensors(n, k):
        zero = torch.randint(16, (n, k // group), dtype=torch.uint8)
        return [codes(n, k // (2 * dtype.itemsize), dtype), scales(n, k // group).bfloat16(), zero]

    return tensors


def _nibbles(w):
    return torch.stack([w & 15, w >> 4], -1)


def _words(dtype, w, scale, zero):
    return _in_groups(dtype, (w[..., None] >> torch.arange(0, 32, 4, dtype=w.dtype, device=w.device)) & 15, scale, zero)


def _mxfp4(dtype, w, exponents):
    q = _nibbles(w).int()
    exponent, mantissa = (q >> 1) & 3, q & 1
    halves = torch.where(exponent == 0, mantissa, (2 + mantissa) << (exponent - 1).clamp(min=0))
    return _in_groups(dtype, torch.where(q > 7, -halves, halves), torch.exp2(exponents - 128.0))


def _blocks(dtype, w, scale):
    repeated = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (w.float() * repeated[: w.size(0), : w.size(1)]).to(dtype)


FORMATS = {
    "int8": Format(lambda n, k: [codes(n, k, torch.int8), scales(n, 1)], _row_scaled),
    "uint8": Format(lambda n, k: [codes(n, k, torch.uint8)], lambda dtype, w: (w.to(dtype) - 128) / 64),
    "int8 groups": Format(lambda n, k: [codes(n, k, torch.int8), scales(k // 16, n).T], _in_groups),
    "e4m3": Format(_float8(torch.float8_e4m3fn), _row_scaled),
    "e5m2": Format(_float8(torch.float8_e5m2), _row_scaled),
    "e4m3 blocks": Format(
        lambda n, k: [_float8(torch.float8_e4m3fn)(n, k)[0], scales(-(-n // 128), -(-k // 128))], _blocks
    ),
    "int4": Format(_int4(torch.uint8, 32), lambda dtype, w, *rest: _in_groups(dtype, _nibbles(w), *rest)),
    "int4 high first": Format(
        _int4(torch.uint8, 96),
        lambda dtype, w, scale, _: _in_groups(dtype, torch.stack([w >> 4, w & 15], -1).int() - 8, scale),
    ),
    "int4 signed": Format(
        _int4(torch.int8, 32),
        lambda dtype, w, scale, _: _in_groups(dtype, torch.stack([w << 4 >> 4, w >> 4], -1), scale),
    ),
    "int4 words": Format(_int4(torch.int32, 32), _words),
    "mxfp4": Format(
        lambda n, k: [codes(n, k // 2, torch.uint8), torch.randint(122, 127, (n, k // 32), dtype=torch.uint8)], _mxfp4
    ),
}


def linear(name):
    return lambda x, *weight: F.linear(x, FORMATS[name].dequantize(x.dtype, *weight))


def check_every_code(run, dtype):
    """Row `n` has code `n` at position `n % 16`, and zeros elsewhere. NaN and infinity must stay in their rows."""
    every = torch.arange(256)
    w = torch.zeros(256, 16, dtype=torch.uint8).index_put((every, every % 16), every.byte()).view(dtype)
    result = run(lambda x, w: F.linear(x, w.to(BF16)), torch.ones(1, 16, dtype=BF16), w)
    torch.testing.assert_close(result.cpu()[0], every.byte().view(dtype).to(BF16), rtol=0, atol=0, equal_nan=True)
