"""UInt64 arithmetic, which torch mostly lacks, on Int tensors that hold the same bits."""

from __future__ import annotations

from collections.abc import Callable

import torch

from fusion.ir.ops import OPS, REDUCTIONS

_shift_right = OPS["logical_right_shift"].reference


def apply(op: str, *bits: torch.Tensor) -> torch.Tensor:
    """Evaluates an op of the op table. Most ops give the same bits for signed and unsigned operands."""
    reference = OPS[op].reference
    if op in ("lt", "le", "gt", "ge"):
        return reference(*map(_flip_top_bit, bits))
    if op in ("minimum", "maximum"):
        return _flip_top_bit(reference(*map(_flip_top_bit, bits)))
    return _DIFFERENT.get(op, reference)(*bits)


def reduce(op: str, bits: torch.Tensor, dim: int) -> torch.Tensor:
    reference = REDUCTIONS[op].reference
    return _flip_top_bit(reference(_flip_top_bit(bits), dim)) if op in ("min", "max") else reference(bits, dim)


def scan(op: str, bits: torch.Tensor, dim: int) -> torch.Tensor:
    reference = REDUCTIONS[op].scan
    return _flip_top_bit(reference(_flip_top_bit(bits), dim)) if op in ("min", "max") else reference(bits, dim)


def _flip_top_bit(bits: torch.Tensor) -> torch.Tensor:
    """Maps unsigned order to signed order, and back."""
    return bits ^ torch.iinfo(torch.int64).min


def _quotient(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    # Half of `a` is not negative, so signed division works on it, and falls short by one at most.
    estimate = torch.where(b < 0, 0, _shift_right(a, torch.ones_like(a)) // b * 2)
    return estimate + apply("ge", a - estimate * b, b)


def _remainder(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a - _quotient(a, b) * b


def _power(base: torch.Tensor, exponent: torch.Tensor) -> torch.Tensor:
    return torch.pow(base * base, _shift_right(exponent, torch.ones_like(base))) * torch.pow(base, exponent & 1)


def _gcd(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    while not (done := b == 0).all():
        a, b = torch.where(done, a, b), _remainder(a, torch.where(done, 1, b))
    return a


_DIFFERENT: dict[str, Callable[..., torch.Tensor]] = {
    "abs": torch.clone,
    "sign": lambda a: (a != 0).long(),
    "div": _quotient,
    "fmod": _remainder,
    "remainder": _remainder,
    "pow": _power,
    "gcd": _gcd,
    "bitwise_right_shift": _shift_right,
}
