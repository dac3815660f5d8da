"""Turns each rounding to BF16 that is widened again into one instruction, whose result is that float already."""

from __future__ import annotations

from fusion.ir.arithmetic import Rewriter, cast
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar
from fusion.lowering.simt.kernel import Kernel
from fusion.scheduler.schedule.intrinsics import intrinsic


def fuse_round_trips(kernel: Kernel) -> Kernel:
    return kernel.with_values(Rewriter(rule=_fused))


def _fused(x: Scalar) -> Scalar | None:
    if x.op != "cast" or x.dtype is not DataType.Float:
        return None
    (rounded,) = x.args
    if rounded.op != "cast" or rounded.dtype is not DataType.BFloat16:
        return None
    return intrinsic("round_to_bf16", cast(rounded.args[0], DataType.Float))
