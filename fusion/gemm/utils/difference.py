"""The measure of error in which DeepGEMM states its tolerances."""

from __future__ import annotations

import torch

from fusion.gemm.checks import expect_dtype, matched_sizes
from fusion.gemm.graphs import declare
from fusion.gemm.utils.arguments import FLOATS, letters_of
from fusion.gemm.utils.computing import Job, computing, returning
from fusion.ir import DataType, Graph
from fusion.ir.functions import eq, reduce_sum, where
from fusion.ir.primitives import cast


def calc_diff(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """`Σ(x - y)² / Σ(x² + y²)` as a 0-d FP64 tensor, or 0 if both are all zero."""
    return _difference((), (x, y))[0]


@computing
def _difference(x: torch.Tensor, y: torch.Tensor) -> Job:
    dims = letters_of(x)
    matched_sizes(x=(x, dims), y=(y, dims))
    for name, each in (("x", x), ("y", y)):
        expect_dtype(name, each, torch.float8_e4m3fn, torch.float8_e5m2, *FLOATS, torch.float64)
    return Job(_graph, (dims, x.dtype, y.dtype))


def _graph(dims: str, *dtypes: torch.dtype) -> Graph:
    inputs = [declare(dims, dtype, ()) for dtype in dtypes]
    x, y = (cast(each, DataType.Double) for each in inputs)
    gap = x - y
    error = reduce_sum(gap * gap, range(x.rank))
    energy = reduce_sum(x * x + y * y, range(x.rank))
    return returning(inputs, where(eq(energy, 0), 0, error / energy))
