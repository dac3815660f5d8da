"""Compares results with an FP64 reference."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# The largest RMS error as a share of the reference's RMS, and the largest error of one element as a share of
# its own size plus that RMS. The second catches a wrong row end, which the first would average away.
TOLERANCES = {
    torch.float32: (3e-5, 3e-4),
    torch.bfloat16: (8e-3, 2**-5),
    torch.float8_e4m3fn: (4e-2, 2**-3),
}
CHUNK = 1 << 25


class WrongResult(Exception):
    """A contender ran, but its result is not the formula's."""


def check_layouts(results: Sequence[Tensor], eager: Sequence[Tensor]) -> None:
    """Another dtype or layout is another amount of work: a transpose could be returned as a view."""
    if len(results) != len(eager):
        raise WrongResult(f"{len(results)} outputs, but eager has {len(eager)}")
    for index, (result, wanted) in enumerate(zip(results, eager)):
        if _layout(result) != _layout(wanted):
            raise WrongResult(f"output {index} is {_layout(result)}, but eager's is {_layout(wanted)}")


def _layout(tensor: Tensor) -> str:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]
    return f"{tensor.dtype} {list(tensor.shape)} with strides {strides}"


def rms_errors(results: Sequence[Tensor], references: Sequence[Tensor]) -> list[float]:
    """The relative RMS error of each output. Raises `WrongResult` if one is out of tolerance."""
    errors = []
    for index, (result, reference) in enumerate(zip(results, references, strict=True)):
        rms, worst = _errors(result, reference)
        rms_limit, worst_limit = TOLERANCES[result.dtype]
        if not (rms <= rms_limit and worst <= worst_limit):
            raise WrongResult(f"output {index} has RMS error {rms:.2g}, and {worst:.2g} in its worst element")
        errors.append(rms)
    return errors


def _errors(result: Tensor, reference: Tensor) -> tuple[float, float]:
    norm = torch.linalg.vector_norm(reference)
    rms = norm / math.sqrt(reference.numel())
    squares, worst = torch.zeros_like(norm), torch.zeros_like(norm)
    for got, wanted in zip(result.flatten().split(CHUNK), reference.flatten().split(CHUNK)):
        error = (got.double() - wanted).abs()
        squares += error.square().sum()
        worst = torch.maximum(worst, (error / (wanted.abs() + rms)).max())
    return (squares.sqrt() / norm).item(), worst.item()


def error_ratio(errors: Sequence[float], eager: Sequence[float]) -> float:
    """The worst output's error over eager's. Errors below FP32's rounding count as equal."""
    least = 2.0**-24
    return max(max(ours, least) / max(theirs, least) for ours, theirs in zip(errors, eager))


def bitwise_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return all(
        torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))
        for a, b in zip(first, second, strict=True)
    )
