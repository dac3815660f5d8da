"""Says what values a program may give, with no rule for any one op's error.

The reference is eager in FP64. It runs again with noise on each result that a narrower type would round, far more than
the rounding, and each noise with both signs. How far that moves a tensor bounds its error. If it changes a comparison,
the program is near a tie, where any choice is right, and what follows need only be finite.
"""

import math
from dataclasses import dataclass, replace

import torch
from frontend.dynamo.fuzzer.programs import run
from torch.utils._python_dispatch import TorchDispatchMode

NOISE = {torch.float32: 2**-15, torch.bfloat16: 2**-5}
"""Relative to a result. That is 512 roundings in FP32, and 8 in BF16."""

_EXACT = """
    _to_copy _unsafe_view abs amax amin as_strided_scatter cat clamp clone constant_pad_nd copy diagonal_backward
    embedding empty empty_like empty_strided fill flip full_like gather index index_copy index_fill index_select
    masked_fill max maximum neg new_empty_strided new_zeros ones_like relu roll scalar_tensor select_backward sgn
    slice_backward threshold_backward where zero zeros zeros_like
"""
_EXACT_IF_WHOLE = ["add", "cumsum", "index_add", "index_put", "mm", "bmm", "mul", "pow", "sub", "sum"]


@dataclass(frozen=True)
class Expected:
    value: torch.Tensor
    tolerance: float
    """Infinite near a tie."""


class _Disturbed(TorchDispatchMode):
    """Adds noise to the results of eager's ops, and notes every comparison and index that they make."""

    def __init__(self, dtype, seed, sign):
        super().__init__()
        self.dtype, self.sign, self.generator = dtype, sign, torch.Generator().manual_seed(seed)
        self.choices, self.forward_choices = [], 0

    def start_backward(self):
        self.forward_choices = len(self.choices)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, operands = op._opname.rstrip("_"), [x for x in args if torch.is_tensor(x) and x.is_floating_point()]
        result = op(*args, **(kwargs or {}))
        if name in ("sgn", "threshold_backward"):
            self.choices.append(operands[-1].sign().char())
        for y in [] if op.is_view else result if isinstance(result, tuple) else [result]:
            if torch.is_tensor(y) and not y.is_floating_point() and operands:
                self.choices.append(y.clone())
            elif (
                torch.is_tensor(y)
                and y.dtype is torch.float64
                and self.sign
                and y.numel()
                and name not in _EXACT.split()
            ):
                self._disturb(y, operands, may_be_exact=name in _EXACT_IF_WHOLE and self.dtype is torch.float32)
        return result

    def _disturb(self, y, operands, *, may_be_exact):
        if may_be_exact and all(map(_is_whole, (y, *operands))):
            return
        # The terms of a sum can cancel, so its error goes with their size too.
        terms = [_size(x).mean().item() * math.sqrt(max(x.numel() / y.numel(), 1)) for x in operands if x.numel()]
        noise = torch.empty(y.shape).uniform_(-0.5, 0.5, generator=self.generator)
        noise += noise.sign() / 2
        y.data.addcmul_(_size(y) + max(terms, default=0) / 4, noise, value=self.sign * NOISE[self.dtype])


def _size(x):
    """The scores that a mask has set to -inf are exact."""
    return x.abs().where(x != -math.inf, 0)


def _is_whole(x):
    return not x.numel() or bool(x.frac().abs().max() == 0 and x.abs().max() < 2**20)


def expectations(program, call, draws):
    """For the results, the memory and the gradients in turn, a list of what is expected of each tensor."""
    program = replace(program, reentrant=None)

    def disturbed(seed, sign):
        remaining = iter(draws)
        function = program.function(plain=True, draw=lambda _: next(remaining).cpu().double())
        with _Disturbed(program.dtype, seed, sign) as mode:
            return mode, run(program, function, call, dtype=torch.float64, before_backward=mode.start_backward)

    (plain, exact), *others = [disturbed(seed, sign) for seed, sign in [(0, 0), (1, 1), (1, -1), (2, 1), (2, -1)]]
    changed = [
        place for mode, _ in others for place, (a, b) in enumerate(zip(plain.choices, mode.choices)) if not a.equal(b)
    ]
    ties_forward = any(place < plain.forward_choices for place in changed)
    # Noise is too near to BF16's own rounding to find every tie.
    ties = bool(changed) or (program.dtype is torch.bfloat16 and any(each.has_kink for each in program.statements))

    def expected(kind, is_tied):
        for value, *moved in zip(*(getattr(outcome, kind) for outcome in (exact, *(each for _, each in others)))):
            yield Expected(value.detach(), math.inf if is_tied else _tolerance(program.dtype, value, moved))

    return {kind: list(expected(kind, ties if kind == "gradients" else ties_forward)) for kind in vars(exact)}


def _tolerance(dtype, value, moved):
    if not (value.is_floating_point() and value.numel()):
        return 0
    # Noise can push the operand of a logarithm or a root below zero, which bounds nothing.
    spread = max((each - value).abs().max().nan_to_num(math.inf, math.inf).item() for each in moved)
    return 2 * spread + NOISE[dtype] * (value.abs().max().item() + 0.25)
