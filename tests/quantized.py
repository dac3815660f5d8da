"""References for the low-precision formats, in plain torch and by table."""

import math

import torch

E4M3 = torch.float8_e4m3fn
E2M1_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E2M1_VALUES = torch.cat([E2M1_SIZES, -E2M1_SIZES])


def awkward(m, n, dtype=torch.bfloat16):
    """Magnitudes that vary by row and by column, a row of zeros, one of subnormals, an inf, a NaN and a -0."""
    x = torch.randn(m, n) * 4 ** torch.randn(m, 1) * (torch.rand(n) + 0.1)
    x[0], x[1] = 0, torch.randn(n) * torch.finfo(dtype).tiny / 4
    x[2, 0], x[-1, -1], x[3, 1] = -math.inf, math.nan, -0.0
    return x.to(dtype)


def block_amax(x, height, width):
    padded = torch.nn.functional.pad(x.float(), (0, -x.size(1) % width, 0, -x.size(0) % height))
    return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).abs().amax((1, 3))


def spread(scales, height, width, shape):
    return scales.float().repeat_interleave(height, 0).repeat_interleave(width, 1)[: shape[0], : shape[1]]


def power_above(x, least=-126):
    exponents = x.double().abs().log2().ceil().nan_to_num(127).clamp(least, 127)
    return torch.exp2(exponents).float()


def to_e4m3(x):
    return x.clamp(-448, 448).to(E4M3)


def to_e2m1(x, ties_to_even=True):
    """Bytes. `argmin` takes the first of two nearest values, so the order of the table is the rule for ties."""
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7] if ties_to_even else range(8))
    sizes = x.double().abs().nan_to_num(6).clamp(max=6)
    codes = order[(sizes[..., None] - E2M1_SIZES[order]).abs().argmin(-1)]
    codes += 8 * (x.signbit() & ~x.isnan() & ((codes != 0) | ties_to_even))
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def from_e2m1(pairs):
    pairs = pairs.view(torch.uint8).long()
    return E2M1_VALUES[torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)]


def to_nvfp4(x, factor, height=1):
    scales = to_e4m3(block_amax(x, height, 16) / 6 * factor)
    return to_e2m1(x.float() * factor / spread(scales, height, 16, x.shape).clamp(min=2**-126)), scales


def exponent_words(scales, fill=0):
    exponents = torch.nn.functional.pad(scales.log2().long() + 127, (0, -scales.size(-1) % 4), value=fill)
    return (exponents.unflatten(-1, (-1, 4)) * 256 ** torch.arange(4)).sum(-1).int()


def swizzled_place(row, column, columns):
    return (row // 128 * -(-columns // 4) + column // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4


def identical(actual, expected):
    """To the bit, but that any NaN will do for another."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = actual.cpu().double(), expected.double()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert ((actual.signbit() == expected.signbit()) | expected.isnan()).all()
