"""Operands for scaled and grouped products, and their results in FP64."""

import itertools

import torch
from quantized import E4M3, from_e2m1, swizzled_place

ENDS = (5, 5, 75, 90)
"""One group is empty, none ends at a tile's edge, and the last leaves some of `CUT` over."""
CUT = 96


def fp8(*shape, dtype=torch.float8_e4m3fn):
    """Small integers, whose sums are exact even at the tensor cores' reduced precision."""
    return torch.randint(-3, 4, shape).to(dtype)


def scales(*shape):
    return torch.rand(shape) / 8 + 1 / 16


def offsets(ends=ENDS):
    return torch.tensor(ends, dtype=torch.int32)


def dequantized(x, factors, height, width):
    """Each factor is for a block with these sides."""
    rows, columns = torch.arange(x.size(-2)) // height, torch.arange(x.size(-1)) // width
    return x.double() * factors.double()[..., rows, :][..., columns]


def swizzled(factors):
    """Its padding is NaN."""
    rows, columns = factors.shape
    stored = torch.full((-(-rows // 128) * 128, -(-columns // 4) * 4), 0xFF, dtype=torch.uint8)
    places = swizzled_place(torch.arange(rows)[:, None], torch.arange(columns), columns)
    stored.view(-1)[places] = factors.view(torch.uint8)
    return stored.view(factors.dtype)


def nvfp4(*shape, block=16, dtype=E4M3):
    """Pairs, their scales, and what they stand for."""
    pairs = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    factors = (torch.rand(*shape[:-1], shape[-1] // block) + 0.1).to(dtype)
    values = from_e2m1(pairs.flatten(0, -2)).view(shape)
    return pairs.view(torch.float4_e2m1fn_x2), factors, dequantized(values, factors, 1, block)


def grouped(a, b, ends, left=None, right=None):
    """`left` and `right` scale rows and columns. What is in no group is zero."""

    def part(x, group, dim, span):
        x = x[group] if x.dim() == 3 else x
        return x.double().narrow(dim, span[0], span[1] - span[0]) if dim is not None else x.double()

    a_dim, b_dim = {(2, 3): (0, None), (3, 2): (None, 1), (2, 2): (1, 0)}[a.dim(), b.dim()]
    products = []
    for group, span in enumerate(itertools.pairwise([0, *ends.tolist()])):
        product = part(a, group, a_dim, span) @ part(b, group, b_dim, span)
        if left is not None:
            rows, columns = (0 if a_dim == 0 else None), (1 if b_dim == 1 else None)
            product = product * part(left, group, rows, span) * part(right, group, columns, span)
        products.append(product)
    if a.dim() == b.dim():
        return torch.stack(products)
    joined = torch.cat(products, 0 if a.dim() == 2 else 1)
    return torch.nn.functional.pad(joined, (0, b.size(-1) - joined.size(1), 0, a.size(-2) - joined.size(0)))


def grouped_operands(cut, make=fp8, m=24, n=32, k=48):
    """Both are contiguous along K. Then scales for their rows and columns, with a size of 1 for K."""
    m, n, k = (CUT if cut == letter else size for letter, size in zip("mnk", (m, n, k)))
    groups = (len(ENDS),)
    a, b = make(*groups * (cut == "n"), m, k), make(*groups * (cut == "m"), n, k).mT
    return a, b, scales(*groups * (cut != "m"), m, 1), scales(*groups * (cut != "n"), 1, n)
