"""Complex arithmetic, searches, repeats, random integers, `logcumsumexp` and `baddbmm`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.op_cases.base import Inputs, Op
from benchmarks.results import Record

VOCABULARY = 50257


def rope(x: Tensor, rotations: Tensor) -> Tensor:
    """RoPE as a product of complex numbers, for `[batch, length, heads, dim]`."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations[:, None]).flatten(-2).type_as(x)


def rope_inputs(make: Inputs) -> list[Tensor]:
    length = make.size(2048)
    angles = make.randn(length, 64, dtype=torch.float32)
    return [make.randn(4, length, 32, 128), torch.polar(torch.ones_like(angles), angles)]


def rope_training_inputs(make: Inputs) -> list[Tensor]:
    x, rotations = rope_inputs(make)
    return [x, rotations, torch.randn_like(x)]


def cross_spectrum(a: Tensor, b: Tensor) -> Tensor:
    return a * b.conj()


def power_spectrum(a: Tensor, b: Tensor) -> Tensor:
    return (a + b).abs().square().mean(-1)


def spectra(make: Inputs) -> list[Tensor]:
    return [make.randn(make.size(4096), 2048, dtype=torch.complex64) for _ in range(2)]


def bucketize(x: Tensor, boundaries: Tensor) -> Tensor:
    return torch.bucketize(x, boundaries, out_int32=True)


def bucketize_inputs(make: Inputs) -> list[Tensor]:
    return [make.randn(make.size(1 << 24), dtype=torch.float32), make.randn(255, dtype=torch.float32).sort().values]


def searchsorted(rows: Tensor, x: Tensor) -> Tensor:
    return torch.searchsorted(rows, x, right=True)


def searchsorted_inputs(make: Inputs) -> list[Tensor]:
    rows, x = (make.randn(make.size(4096), width, dtype=torch.float32) for width in (1024, 2048))
    return [rows.sort().values, x]


def repeat_heads(x: Tensor) -> Tensor:
    return x.repeat_interleave(4, dim=1)


def heads(make: Inputs) -> list[Tensor]:
    return [make.randn(4, 8, make.size(4096), 128)]


def repeat_rows(x: Tensor, counts: Tensor) -> Tensor:
    return x.repeat_interleave(counts, dim=0, output_size=4 * len(x))


def rows_and_counts(make: Inputs) -> list[Tensor]:
    rows = make.size(8192)
    return [make.randn(rows, 1024), make.randint(rows, 4 * rows).bincount(minlength=rows)]


def random_tokens(tokens: Tensor) -> Tensor:
    return torch.randint_like(tokens, VOCABULARY)


def tokens(make: Inputs) -> list[Tensor]:
    return [make.randint(VOCABULARY, make.size(1 << 24))]


class RandomTokens(Op):
    """A draw has other numbers than eager's, so its range, mean and deviation are checked."""

    def check(self, sample: Sequence[Tensor], reference: Sequence[Tensor]) -> Record:
        (drawn,), deviation = sample, VOCABULARY / math.sqrt(12)
        errors = (drawn.double().mean() - (VOCABULARY - 1) / 2, drawn.double().std() - deviation)
        is_uniform = all(abs(error) < 5 * deviation / math.sqrt(drawn.numel()) for error in errors)
        return {} if is_uniform and 0 <= drawn.min() <= drawn.max() < VOCABULARY else {"error": "it is not uniform"}


def logcumsumexp(x: Tensor) -> Tensor:
    return x.logcumsumexp(-1)


def logits(make: Inputs) -> list[Tensor]:
    return [make.randn(make.size(4096), 4096, dtype=torch.float32)]


def logits_and_gradient(make: Inputs) -> list[Tensor]:
    return logits(make) + logits(make)


def alibi_weights(q: Tensor, k: Tensor, alibi: Tensor) -> Tensor:
    return alibi.baddbmm(q, k.mT, alpha=0.125).softmax(-1)


def alibi_inputs(make: Inputs) -> list[Tensor]:
    length = 8 * make.size(128)
    return [make.randn(64, length, 64), make.randn(64, length, 64), make.randn(64, 1, length)]


CASES = [
    Op("complex", "complex RoPE", rope, rope_inputs),
    Op("complex", "complex RoPE", rope, rope_training_inputs, differentiated=1),
    Op("complex", "cross spectrum", cross_spectrum, spectra),
    Op("complex", "power spectrum", power_spectrum, spectra),
    Op("search", "bucketize", bucketize, bucketize_inputs),
    Op("search", "searchsorted", searchsorted, searchsorted_inputs),
    Op("repeat", "repeat_interleave by 4", repeat_heads, heads),
    Op("repeat", "repeat_interleave by counts", repeat_rows, rows_and_counts),
    RandomTokens("random", "randint_like", random_tokens, tokens),
    Op("scan", "logcumsumexp", logcumsumexp, logits),
    Op("scan", "logcumsumexp", logcumsumexp, logits_and_gradient, differentiated=1),
    Op("baddbmm", "baddbmm and softmax", alibi_weights, alibi_inputs),
]
