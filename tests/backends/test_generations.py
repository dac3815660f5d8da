"""Each tile program compiles for each generation at a model's sizes, and is right at ragged ones."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from attention_cases import assert_close
from lowering.programs.matmuls import BF16, matrix
from support import close, long, unpoisoned

import fusion
from fusion import DataType, ops
from fusion.backends.cuda import nvrtc
from fusion.backends.cuda.backend import current_gpu
from fusion.scheduler.device import DESCRIBED_GPUS

E4M3 = torch.float8_e4m3fn
DIM = 128
GENERATIONS = ("sm_80", "sm_86", "sm_89", "sm_100", "sm_120")
"""Hopper's kernels have tests of their own."""


class Program(NamedTuple):
    scheduler: str
    build: Callable
    reference: Callable
    inputs: Callable
    """Takes a function that makes a matrix, and the sizes."""
    large: tuple
    ragged: tuple


def blank(rows, columns, *, batch=(), dtype=BF16):
    return torch.empty(*batch, rows, columns, dtype=dtype)


def narrow(x):
    return ops.cast(x, DataType.BFloat16)


def residual(x, weight, skipped):
    return [narrow(ops.add(ops.linear(x, weight), skipped))]


def with_residual(scheduler, large, ragged):
    def inputs(make, m, n, k):
        return [make(m, k), make(n, k), make(m, n)]

    def reference(x, weight, skipped):
        return [(x @ weight.T).to(BF16).double() + skipped]

    return Program(scheduler, residual, reference, inputs, large, ragged)


def int8_inputs(make, m, n, k):
    return [make(m, k), torch.randint(-8, 8, (n, k), dtype=torch.int8)]


def block_scaled_inputs(make, m, n, k):
    left, right = (2.0 ** torch.randint(-2, 2, shape) for shape in ((k // 128, m), (k // 128, -(-n // 128))))
    return [make(m, k, dtype=E4M3), make(n, k, dtype=E4M3).T, left.T, right]


def block_scaled_reference(a, b, left, right):
    right = right.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, : b.size(1)]
    return [(a * left.repeat_interleave(128, 1)) @ (b * right)]


def grouped_inputs(make, m, n, k):
    return [make(m, k), make(n, k, batch=(3,)).mT, torch.tensor([m // 3, m // 3, m], dtype=torch.int32)]


def grouped_reference(a, b, ends):
    return [torch.cat([rows @ weight for rows, weight in zip(a.tensor_split(ends[:-1].long()), b, strict=True)])]


def attention_inputs(make, heads, queries, keys):
    return [make(length, DIM, batch=(1, heads)) for length in (queries, keys, keys, queries)]


def attention(is_causal, trains, large, ragged):
    def build(q, k, v, gradient):
        output, sums, seed, offset = ops.sdpfa_fwd(q, k, v, None, None, None, is_causal, None)
        return (
            ops.sdpfa_bwd(gradient, q, k, v, output, sums, None, is_causal, seed, offset, None) if trains else [output]
        )

    def reference(q, k, v, gradient):
        leaves = [x.requires_grad_() for x in (q, k, v)]
        hidden = torch.full((q.size(2), k.size(2)), -math.inf if is_causal else 0.0).triu(1)
        output = (q @ k.mT * DIM**-0.5 + hidden).softmax(-1) @ v
        return torch.autograd.grad(output, leaves, gradient) if trains else [output.detach()]

    return Program("attention", build, reference, attention_inputs, large, ragged)


LAYER = 4096, 4096, 4096
PROGRAMS = {
    "gemm": with_residual("matmul", LAYER, (150, 72, 200)),
    "gemv": with_residual("gemv", (8, 4096, 4096), (3, 40, 584)),
    "attention": attention(True, True, (32, 4096, 4096), (1, 75, 75)),
    "decoding": attention(False, False, (8, 1, 8192), (2, 1, 333)),
    "dequantizing": Program(
        "matmul",
        lambda x, codes: [ops.linear(x, narrow(codes))],
        lambda x, codes: [x @ codes.T],
        int8_inputs,
        LAYER,
        (37, 72, 208),
    ),
    "block-scaled": Program(
        "matmul",
        lambda *operands: ops.scaled_mm(*operands, dtype=DataType.Float)[:1],
        block_scaled_reference,
        block_scaled_inputs,
        LAYER,
        (75, 136, 256),
    ),
    "grouped": Program(
        "matmul", lambda *x: [ops.grouped_mm(*x)], grouped_reference, grouped_inputs, LAYER, (100, 72, 136)
    ),
}


def define(program, inputs, backend, arch):
    with fusion.FusionDefinition(backend, matmul="fusion", arch=arch) as fd:
        for result in program.build(*(fd.from_pytorch(x, static_sizes=True) for x in inputs)):
            fd.add_output(result)
    return fd


def cases(everywhere, in_turn):
    """Every program on every generation. By default some run on all of them, and others on one generation each."""
    turns = dict(zip(in_turn, GENERATIONS, strict=False))
    for name, generation in itertools.product(PROGRAMS, DESCRIBED_GPUS):
        is_default = generation in GENERATIONS if name in everywhere else turns.get(name) == generation
        yield (name, generation) if is_default else long(name, generation)


@pytest.mark.parametrize(
    ("name", "generation"),
    [*cases(["gemm", "gemv", "attention"], ["decoding", "dequantizing", "block-scaled", "grouped"])],
)
def test_it_fits_and_does_not_spill(name, generation):
    program, gpu = PROGRAMS[name], DESCRIBED_GPUS[generation]
    with unpoisoned():
        inputs = program.inputs(blank, *program.large)
    plan = fusion.FusionExecutorCache(define(program, inputs, "cuda", generation).fusion)._plan(inputs)
    codes = [each.code for each in plan.launches if each.kernel.scheduler == program.scheduler]
    assert len(codes) >= 1 + (name == "attention")
    for code in codes:
        usage = nvrtc.resource_usage(code.source, nvrtc.nearest_arch(generation + "a" * gpu.has_wgmma))
        assert usage.spill_bytes == 0 and code.shared_bytes <= gpu.shared_bytes
        assert gpu.resident_blocks(math.prod(code.block), usage.registers) >= 1


@pytest.mark.parametrize(("name", "generation"), [*cases([], ["gemm", "attention", "gemv"])])
@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
def test_ragged_sizes(backend, name, generation):
    if backend.name == "cuda":
        try:
            current_gpu(generation)
        except RuntimeError as error:
            pytest.skip(str(error))
    program = PROGRAMS[name]
    inputs = program.inputs(matrix, *program.ragged)
    fd = define(program, moved := backend.move_all(inputs), backend.name, generation)
    report = fd.explain(moved)
    assert program.scheduler in [each.scheduler for each in report.kernels] and not report.fallbacks, str(report)
    expected = program.reference(*(x.double() for x in inputs))
    results = [x.cpu() for x in fd.execute(moved)]
    if program.scheduler == "attention":
        assert_close(results, expected, BF16)
    else:
        close(*results, *expected, scale=8)
