"""Scans tuples with ATen's elementwise ops."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fusion.ir.combining import CombineFunction
from fusion.ir.ops import OPS, convert
from fusion.ir.scalar import walk


def scan_tuples(combiner: CombineFunction, leaves: Sequence[torch.Tensor], dim: int) -> list[torch.Tensor]:
    """The inclusive scan, in linear work: the pairs of neighbours are scanned, and the elements between them follow."""
    results = [x.clone().movedim(dim, 0) for x in leaves]
    if len(results[0]) > 1:
        pairs = _combine(combiner, [x[:-1:2] for x in results], [x[1::2] for x in results])
        for x, scanned in zip(results, scan_tuples(combiner, pairs, 0), strict=True):
            x[1::2] = scanned
        between = _combine(combiner, [x[1:-1:2] for x in results], [x[2::2] for x in results])
        for x, scanned in zip(results, between, strict=True):
            x[2::2] = scanned
    return [x.movedim(0, dim) for x in results]


def _combine(combiner: CombineFunction, earlier: list[torch.Tensor], later: list[torch.Tensor]) -> list[torch.Tensor]:
    values = dict(zip(combiner.parameters, (*earlier, *later), strict=True))
    for x in walk(combiner.results):
        args = [values[arg] for arg in x.args]
        if x.is_constant:
            values[x] = torch.full_like(later[0], x.value, dtype=x.dtype.torch_dtype)
        elif x.op == "cast":
            values[x] = convert(args[0], x.dtype)
        elif x.op == "all":
            values[x] = torch.stack(args).all(0)
        elif args:
            values[x] = OPS[x.op].reference(*args)
    return [values[x].clone() for x in combiner.results]
