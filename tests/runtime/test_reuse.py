"""What must not be compiled again."""

import functools

import pytest
import torch
from runtime.programs import define_scale, in_new_process, matrix, no_new_kernels, on_kernel_backends
from support import close, unpoisoned

import fusion
from examples.rms_norm import define_rms_norm
from fusion import DataType, FusionDefinition

BF16 = DataType.BFloat16


def layer_norm(ops, x, weight):
    variance, mean = ops.var_mean(x, [1], correction=0, keepdim=True)
    return ops.mul(ops.mul(ops.sub(x, mean), ops.rsqrt(ops.add(variance, 1e-5))), weight)


def softmax(ops, x):
    powers = ops.exp(ops.sub(x, ops.max(x, [1], keepdim=True)))
    return ops.div(powers, ops.sum(powers, [1], keepdim=True))


def swiglu(ops, a, b):
    return ops.mul(ops.silu(a), b)


def define(formula, ranks, backend):
    with FusionDefinition(backend=backend) as fd:
        inputs = [fd.define_tensor([-1] * rank, contiguity=True, dtype=BF16) for rank in ranks]
        fd.add_output(fd.ops.cast(formula(fd.ops, *(fd.ops.cast(x, DataType.Float) for x in inputs)), BF16))
    return fd


def blank(ranks, rows, width, device="cpu"):
    with unpoisoned():
        return [torch.empty((rows, width)[-rank:], dtype=torch.bfloat16, device=device) for rank in ranks]


@on_kernel_backends
def test_a_second_process_compiles_nothing(backend, tmp_path):
    program = f"""
import torch, fusion
from examples.manual_schedule import define_row_sum
from examples.rms_norm import check, define_rms_norm
x, weight = (torch.randn(shape, device="{backend.device}").bfloat16() for shape in ((5, 264), (264,)))
check(*define_rms_norm("{backend.name}").execute([x, weight]), x, weight)
define_row_sum("{backend.name}").manual_execute([x.float()])
print(fusion.stats().compiled, fusion.stats().disk_hits)
"""
    for hash_seed, counts in (("1", ["2", "0"]), ("2", ["0", "2"])):
        done = in_new_process(program, FUSION_CACHE_DIR=str(tmp_path), PYTHONHASHSEED=hash_seed)
        assert done.stdout.split() == counts, done.stderr


@on_kernel_backends
@pytest.mark.parametrize(
    ("definition", "ranks", "width"),
    [
        (define_rms_norm, (2, 1), 4096),
        (functools.partial(define, layer_norm, (2, 1)), (2, 1), 4096),
        (functools.partial(define, softmax, (2,)), (2,), 4096),
        (functools.partial(define, swiglu, (2, 2)), (2, 2), 14336),
    ],
    ids=["rms_norm", "layer_norm", "softmax", "swiglu"],
)
def test_another_batch_size_compiles_nothing(backend, definition, ranks, width):
    fd = definition(backend.name)
    (first,) = fd.explain(blank(ranks, 16384, width, backend.device)).kernels
    for rows in (16000, 16001):
        with no_new_kernels():
            (second,) = fd.explain(blank(ranks, rows, width, backend.device)).kernels
        assert second.source == first.source
        assert second.bytes_moved < first.bytes_moved


def test_kernels_grow_with_the_logarithm_of_the_range_of_row_lengths(monkeypatch):
    monkeypatch.setattr("fusion.runtime.executor.compile_all", lambda backend, codes: {})  # Only the text matters.
    fd, seen = define(softmax, (2,), "cuda"), set()
    for octave in range(8, 16):
        before = len(seen)
        for width in range(2**octave, 2 ** (octave + 1), 2**octave // 32):
            seen.update(kernel.source for kernel in fd.explain(blank((2,), 1024, width)).kernels)
        assert len(seen) - before <= 8, f"the 32 widths from {2**octave} took {len(seen) - before} new kernels"


@on_kernel_backends
def test_an_equal_definition_finds_its_kernel_in_memory(backend):
    x = torch.randn(6, 40)
    backend.run(define_scale(backend.name), [x, 2.0])
    with no_new_kernels():
        close(*backend.run(define_scale(backend.name), [x, 2.0]), x * 2)


@on_kernel_backends
def test_each_repeated_call_is_one_memory_hit(backend):
    fd, x = define_scale(backend.name), backend.move(torch.randn(6, 40))
    fd.execute([x, 2.0])
    before = fusion.stats()
    for _ in range(3):
        fd.execute([x, 2.0])
    assert fusion.stats().memory_hits == before.memory_hits + 3


@on_kernel_backends
def test_a_run_time_scalar_changes_the_result_and_no_kernel(backend):
    fd, x = define_scale(backend.name), torch.randn(6, 40)
    backend.run(fd, [x, 2.0])
    with no_new_kernels():
        for factor in (-3.5, 0.0, 1.0, float("inf"), float("nan")):
            close(*backend.run(fd, [x, factor]), x.double() * factor)


@on_kernel_backends
def test_a_cpu_scalar_tensor_changes_the_result_and_no_kernel(backend):
    with backend.define() as fd:
        x, factor = matrix(fd), fd.define_tensor([], is_cpu=True)
        fd.add_output(fd.ops.mul(x, fd.ops.add(factor, 1.0)))
    x, factor = backend.move(torch.randn(6, 40)), torch.tensor(2.0)
    fd.execute([x, factor])
    with no_new_kernels():
        for value in (-3.5, 0.0, 7.0):
            close(*fd.execute([x, factor.fill_(value)]), x.double() * (value + 1))
