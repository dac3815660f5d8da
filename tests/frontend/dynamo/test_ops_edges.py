"""The rows of the op table on every type, on special values, and on unusual shapes and layouts.

These ask what a row means, which the `aten` back end answers without building hundreds of kernels.
"""

from math import inf, nan

import pytest
import torch
from compiled import accepted, check, table

pytestmark = pytest.mark.parametrize("backend", ["aten", "cuda"], indirect=True)

FLOATS = torch.tensor([0.0, -0.0, 1, -1, 0.5, -2.5, 3, 7, -7, 0.1, 100.3, -1e4, inf, -inf, nan])
INTEGERS = torch.tensor([0, 1, -1, 2, -2, 3, 7, -7, 5, 100, -100, 31, 33, 2**31 - 1, 70001])
TYPES = ("bool", "int32", "int64", "float16", "bfloat16", "float32", "float64")


def typed():
    """Of each type a row, a column to broadcast against it that has no integer zero, and a 0-d tensor."""
    inputs = {}
    for name in TYPES:
        dtype = getattr(torch, name)
        row = (FLOATS if dtype.is_floating_point else INTEGERS).to(dtype)
        column = row[not dtype.is_floating_point :, None]
        inputs |= {name: row, f"{name}_column": column, f"{name}_0d": torch.tensor(2.7).to(dtype)}
    return inputs


def test_unary_ops(backend):
    names = """
        acos asinh atanh cos tanh exp expm1 log1p erf sqrt rsqrt sigmoid neg abs reciprocal relu bitwise_not ceil round
        logical_not isnan isinf signbit nan_to_num sum prod amax any all argmax count_nonzero
    """
    cases = [f"{x}.{name}()" for name in names.split() for x in ("bool", "int32", "bfloat16", "float64")]
    check(backend, accepted(backend, cases, typed()), typed())


@pytest.mark.parametrize(
    "names", ["add rsub mul div floor_divide fmod remainder", "pow maximum fmin copysign eq lt logical_xor bitwise_and"]
)
def test_promotion(backend, names):
    pairs = """
        bool, bool_column; int32, int64_column; int64, bfloat16_column; bfloat16, float16_column
        float64, float32_column; int32, int64_0d; bfloat16, float64_0d; float16, 0.1; int64, 2.5; bool, 2; 2, int32
    """
    cases = [f"torch.{name}({pair})" for name in names.split() for pair in table(pairs)]
    check(backend, accepted(backend, cases, typed()), typed())


def test_options_and_overloads(backend):
    cases = """
        torch.add(bool, bool_column, alpha=True); aten.sub.Scalar(float32, 2, 3); torch.rsub(int32, 2, alpha=3)
        torch.div(int64, int32_column, rounding_mode="trunc"); int32 << 3; int64 >> int64_column.abs() % 64
        float32.clamp(1, -1); int32.clamp(0.5, 3); float32.clamp(min=float32_column)
        float32.round(decimals=1); float64.round(decimals=-1); float32.lerp(float32_column, 1.0)
        torch.where(bool_column, int32, 0.5); torch.where(bool, float16, float64_0d); torch.gcd(int32, int64_column)
        float32.bool(); float32[:12].int(); float32.masked_fill(bool, float64_0d); bool.max(0); bool.cummin(0)
        int32.sum(dtype=torch.float16); float32[:12].cumsum(0, dtype=torch.int32); bool.sum(dtype=torch.bool)
        bfloat16.fmod(0.1) > 0.05; float16 % 0.1 > 0.05; bfloat16 == 0.1
    """
    check(backend, table(cases), typed())


def test_signs_of_zeros(backend):
    cases = """
        -float32; float32 + 0; float32 * 0; float32.abs(); float32.ceil(); float32.round(); float32 // float32_column
        float32.fmod(float32_column); float32.copysign(float32_column[:-1]); float32.round(decimals=-1)
    """
    check(backend, [f"({case}).reciprocal()" for case in table(cases)], typed())


def test_factories(backend):
    cases = """
        arange(5); arange(0); arange(9, 2, -3); arange(0, 1, 0.1); arange(300, dtype=torch.bfloat16); eye(3, 4)
        arange(0, 4_000_000_000, 1_000_000_000); linspace(0, 1, 7); full((2,), True); scalar_tensor(3)
        full((2,), 2.7, dtype=torch.int32); full((2,), -1e9, dtype=torch.bfloat16); ones(2, 0)
    """
    check(backend, [f"torch.{case[:-1]}, device=device)" for case in table(cases)], {})


ODD_TENSORS = {
    "0-d": lambda: torch.randn(()),
    "empty": lambda: torch.randn(3, 0),
    "single": lambda: torch.randn(1, 1),
    "transposed": lambda: torch.randn(5, 4).t(),
    "channels-last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "expanded integers": lambda: torch.randint(-3, 3, (1, 5), dtype=torch.int32).expand(4, 5),
    "stepped bools": lambda: (torch.randn(4, 10) > 0)[:, 1::2],
    "ties and NaN": lambda: torch.tensor([[1, 3, 3, 0], [nan, 1, nan, inf], [-inf] * 4, [torch.finfo().min] * 4]),
}


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("kind", ODD_TENSORS)
def test_odd_tensors(backend, kind):
    cases = """
        x.sum(); x.sum(-1); x.mean(0, True); x.prod(0); x.amax(0); x.max(-1); x.argmin(); x.any(0); x.var(correction=30)
        x.norm(0, 0); x.logsumexp(0); x.softmax(-1); x.cumsum(0); x.cummax(-1)
        x.flip(0); x.repeat(2, 1, 1, 2); torch.cat([x, x], -1); torch.stack([x, x], -1); x.transpose(0, -1) * 2
        x.squeeze() * 2; x[-9:9:2] * 2; x[5:2] * 2; F.pad(x, (2, -1)); x.double(); torch.full_like(x, 2.5)
        x.slice_scatter(x[1::2], 0, 0, x.shape[0] // 2 * 2, 2); x.select_scatter(x[0], 0, -1)
        x.index_select(0, zero); x[zeros - 1]; x[zeros[:0]]; x.gather(0, torch.zeros_like(x, dtype=torch.int64))
        x.scatter_add(0, torch.zeros_like(x, dtype=torch.int64), x); x.index_fill(0, zero, 1)
        x.index_put((zeros,), x.new_ones(()), accumulate=True); x.index_put((x > 0,), x.new_ones(()))
    """
    inputs = {"x": ODD_TENSORS[kind](), "zero": torch.tensor(0), "zeros": torch.tensor([0, 0])}
    check(backend, accepted(backend, table(cases), inputs), inputs)
