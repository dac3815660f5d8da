"""The builder and `torch.compile` ask one segmenter, so they fuse the same matmuls and give the same reasons."""

import pytest
import torch
import torch.nn.functional as F

import fusion
from fusion import DataType, FusionDefinition

BATCH, LENGTH, HEADS, HEAD, K = 2, 64, 4, 64, 64
N, HALF = HEADS * HEAD, HEAD // 2
X, WEIGHT, RESULT = (BATCH, LENGTH, K), (N, K), (BATCH, LENGTH, N)
BARE = "nothing fuses into it that cuBLAS cannot do"


def narrow(ops, x):
    return ops.cast(x, DataType.BFloat16)


def chunks(ops, x, shape):
    """The two halves of the last dim."""
    *outer, width = shape
    return [ops.slice(x, [0] * len(outer) + [start], [*outer, start + width // 2]) for start in (0, width // 2)]


def rotate_half(x, weight, cos, sin):
    """As Hugging Face's models write RoPE."""
    q = F.linear(x, weight).view(BATCH, LENGTH, HEADS, HEAD).transpose(1, 2)
    return q * cos + torch.cat((-q[..., HALF:], q[..., :HALF]), -1) * sin


def built_rotate_half(ops, x, weight, cos, sin):
    shape = [BATCH, HEADS, LENGTH, HEAD]
    q = ops.permute(ops.reshape(ops.linear(x, weight), [BATCH, LENGTH, HEADS, HEAD]), [0, 2, 1, 3])
    first, second = chunks(ops, q, shape)
    cos, sin = (ops.broadcast_in_dim(table, shape, [2, 3]) for table in (cos, sin))
    return ops.add(ops.mul(q, cos), ops.mul(ops.cat([narrow(ops, ops.neg(second)), first], -1), sin))


def rope_on_halves(x, weight, cos, sin):
    a, b = F.linear(x, weight).view(BATCH, LENGTH, HEADS, HEAD).chunk(2, -1)
    return torch.cat((a * cos - b * sin, a * sin + b * cos), -1)


def rope_on_pairs(x, weight, cos, sin):
    a, b = F.linear(x, weight).view(BATCH, LENGTH, HEADS, HALF, 2).chunk(2, -1)
    return torch.cat((a * cos - b * sin, a * sin + b * cos), -1)


def built_rope(*features):
    def program(ops, x, weight, cos, sin):
        shape = [BATCH, LENGTH, HEADS, *features]
        a, b = chunks(ops, ops.reshape(ops.linear(x, weight), shape), shape)
        cos, sin = (ops.broadcast_in_dim(t, [*shape[:-1], shape[-1] // 2], [*range(1, len(shape))]) for t in (cos, sin))
        return ops.cat([ops.sub(ops.mul(a, cos), ops.mul(b, sin)), ops.add(ops.mul(a, sin), ops.mul(b, cos))], -1)

    return program


def swiglu_on_halves(x, weight):
    gate, up = F.linear(x, weight).chunk(2, -1)
    return F.silu(gate) * up


def built_swiglu_on_halves(ops, x, weight):
    gate, up = chunks(ops, ops.linear(x, weight), RESULT)
    return ops.mul(ops.silu(gate), up)


def built_gelu(ops, x):
    return ops.mul(ops.mul(x, 0.5), ops.add(ops.erf(ops.mul(x, 0.5**0.5)), 1.0))


def built_centred(ops, x):
    return ops.sub(x, ops.broadcast_in_dim(ops.sum(x, [2]), RESULT, [0, 1]))


def centred(x):
    return x - x.sum(-1, keepdim=True)


# The shapes of the arguments, the program for each front end, the kernels' schedulers, and part of each reason.
PROGRAMS = {
    "RoPE by rotate_half": ([X, WEIGHT, *[(LENGTH, HEAD)] * 2], rotate_half, built_rotate_half, ["matmul"], []),
    "RoPE on halves": ([X, WEIGHT, *[(LENGTH, 1, HALF)] * 2], rope_on_halves, built_rope(HEAD), ["matmul"], []),
    "RoPE on pairs": ([X, WEIGHT, *[(LENGTH, 1, HALF, 1)] * 2], rope_on_pairs, built_rope(HALF, 2), ["matmul"], []),
    "bias and GELU": (
        [X, WEIGHT, (N,)],
        lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)),
        lambda ops, x, weight, bias: built_gelu(ops, ops.linear(x, weight, bias)),
        ["matmul"],
        [],
    ),
    "SwiGLU with two weights": (
        [X, WEIGHT, WEIGHT],
        lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up),
        lambda ops, x, gate, up: ops.mul(ops.silu(ops.linear(x, gate)), ops.linear(x, up)),
        ["matmul"],
        [],
    ),
    "SwiGLU on halves": ([X, WEIGHT], swiglu_on_halves, built_swiglu_on_halves, ["matmul"], []),
    "residual": (
        [X, WEIGHT, RESULT],
        lambda x, weight, residual: residual + F.linear(x, weight),
        lambda ops, x, weight, residual: ops.add(residual, ops.linear(x, weight)),
        ["matmul"],
        [],
    ),
    "no epilogue": ([X, WEIGHT, (N,)], F.linear, lambda ops, *operands: ops.linear(*operands), [], [BARE]),
    "a reduction of whole rows": (
        [X, WEIGHT],
        lambda x, weight: centred(F.linear(x, weight)),
        lambda ops, x, weight: built_centred(ops, ops.linear(x, weight)),
        ["inner"],
        ["reduces only"],
    ),
    "a scan": (
        [X, WEIGHT],
        lambda x, weight: F.linear(x, weight).cumsum(-1),
        lambda ops, x, weight: ops.cumsum(ops.linear(x, weight), -1),
        ["scan"],
        ["a scan does not fuse"],
    ),
    "an epilogue that the next kernel computes as cheaply": (
        [X, WEIGHT, RESULT, (3, *RESULT)],
        lambda x, weight, residual, other: (residual + F.linear(x, weight)).tanh() * other,
        lambda ops, x, weight, residual, other: ops.mul(
            narrow(ops, ops.tanh(ops.add(residual, ops.linear(x, weight)))), other
        ),
        ["pointwise"],
        ["does not map onto the tiles"],
    ),
    "an epilogue that saves next to nothing": (
        [(BATCH, LENGTH, 1024), (N, 1024), RESULT],
        lambda x, weight, residual: (total := residual + F.linear(x, weight), centred(total)),
        lambda ops, x, weight, residual: (
            total := narrow(ops, ops.add(residual, ops.linear(x, weight))),
            built_centred(ops, total),
        ),
        ["inner"],
        ["cuBLAS and a separate kernel should be faster"],
    ),
    "rows that TMA cannot address": (
        [(BATCH, LENGTH, K + 4), (N, K + 4)],
        lambda x, weight: F.linear(x, weight).tanh(),
        lambda ops, x, weight: ops.tanh(ops.linear(x, weight)),
        ["pointwise"],
        ["TMA cannot address an operand"],
    ),
}


def outcome(report):
    kernels = [(each.scheduler, each.bytes_moved) for each in report.kernels]
    return kernels, [each.reason.removeprefix("it runs in ATen, as ") for each in report.fallbacks]


@pytest.mark.parametrize("name", PROGRAMS)
def test_both_front_ends_decide_alike(name):
    shapes, function, program, schedulers, reasons = PROGRAMS[name]
    inputs = [torch.zeros(shape, dtype=torch.bfloat16) for shape in shapes]
    with FusionDefinition() as fd:
        result = program(fd.ops, *(fd.from_pytorch(x, static_sizes=True) for x in inputs))
        for each in result if isinstance(result, tuple) else [result]:
            fd.add_output(narrow(fd.ops, each))

    kernels, fallbacks = outcome(fusion.explain(lambda *given: function(*given), *inputs, backend="cuda"))
    assert (kernels, fallbacks) == outcome(fd.explain(inputs, backend="cuda"))
    assert [scheduler for scheduler, _ in kernels] == schedulers
    assert all(part in reason for part, reason in zip(reasons, fallbacks, strict=True)), fallbacks
