"""Long math functions are called where their unrolled copies would be many, and a manual unroll is bounded."""

import re

import pytest
import torch
from lowering.programs.matmuls import define, force, matrix, narrow
from support import close, nvrtc_arch
from torch.nn.attention.flex_attention import flex_attention

import fusion
from fusion import ParallelType, ops
from fusion.backends.cuda import nvrtc, outlining, printer
from fusion.ir import DataType
from fusion.ir.arithmetic import apply
from fusion.ir.ops import CODE_SIZES, OPS
from fusion.ir.scalar import symbol
from fusion.lowering.simt.kernel import Effect, Kernel
from fusion.lowering.simt.signature import signature_of
from fusion.scheduler.gemm.config import GemmConfig
from fusion.scheduler.schedule.stages import Schedule

on_gpu_backends = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)


def source_of(fd, inputs, **options):
    (kernel,) = fd.explain(inputs, backend="cuda", **options).kernels
    return kernel.source


def functions_in(source):
    return re.findall(r"^NOINLINE \w+ (\w+\(.*?\))", source, re.MULTILINE)


def chain(length):
    def program(x, y):
        for _ in range(length):
            x = ops.remainder(ops.add(x, y), 0.75)
        return [ops.sin(x)]

    return program


def test_a_few_copies_are_inlined():
    inputs = [torch.rand(64, dtype=torch.float64) for _ in range(2)]
    assert functions_in(source_of(define(chain(2), inputs), inputs)) == []


@on_gpu_backends
def test_a_long_chain_calls_its_costliest_function(backend):
    inputs = x, y = [torch.rand(64, dtype=torch.float64) for _ in range(2)]
    fd = define(chain(70), inputs, backend.name)
    assert functions_in(source_of(fd, inputs)) == ["remainder_call0(double a)"]
    for _ in range(70):
        x = (x + y) % 0.75
    close(*backend.run(fd, inputs), x.sin())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("backend", [pytest.param("emulator", marks=pytest.mark.long), "cuda"], indirect=True)
def test_a_call_has_the_bits_of_an_inlined_copy(backend, dtype):
    """Each op is used once in one kernel, and so often in a manual schedule's unrolled loop that it is called."""
    compute_type, generator = DataType.from_torch(dtype), torch.Generator().manual_seed(0)
    x, y = (torch.randn(8, 512, generator=generator).mul(scale).to(dtype) for scale in (3, 5))
    x[0], y = x[0] * 2**20, y + (y == 0)
    for name in (name for name in CODE_SIZES if compute_type.kind in OPS[name].kinds and hasattr(ops, name)):
        inputs = backend.move_all([x, y][: OPS[name].arity])
        with backend.define() as manual:
            manual.add_output(result := getattr(ops, name)(*map(manual.from_pytorch, inputs)))
            result.axis(0).parallelize(ParallelType.block_x)
            result.axis(1).parallelize(ParallelType.unroll)
        with backend.define() as automatic:
            automatic.add_output(getattr(ops, name)(*map(automatic.from_pytorch, inputs)))
        is_long = outlining.Function(name, compute_type, ()).size > 0
        assert len(functions_in(source_of(manual, inputs, manual=True))) == is_long, name
        assert functions_in(source_of(automatic, inputs)) == [], name
        (called,), (inlined,) = manual.manual_execute(inputs), automatic.execute(inputs)
        assert called.view(torch.uint8).equal(inlined.view(torch.uint8)), name


@on_gpu_backends
def test_an_epilogue_calls_without_serialising_wgmma(backend, monkeypatch):
    force(monkeypatch, GemmConfig(256))
    inputs = x, w = [matrix(128, 64), matrix(256, 64)]
    fd = define(lambda x, w: [narrow(ops.remainder(ops.linear(x, w), 0.75))], inputs, backend.name)
    source = source_of(fd, inputs)
    assert functions_in(source) == ["remainder_call0(float a)"]
    usage = nvrtc.resource_usage(source, nvrtc_arch())
    assert (usage.spill_bytes, usage.serializes_wgmma) == (0, False)
    close(*backend.run(fd, inputs), (x.double() @ w.double().T).bfloat16().double() % 0.75)


def attention_source(score_mod):
    q, k, v = (torch.empty(2, 8, 2048, 128, dtype=torch.bfloat16) for _ in range(3))
    report = fusion.explain(lambda q, k, v: flex_attention(q, k, v, score_mod), q, k, v, backend="cuda")
    return report.kernels[-1].source


@pytest.mark.hopper_only("wgmma")
def test_a_score_function_is_called_while_wgmma_runs():
    source = attention_source(lambda score, b, h, i, j: score.sin())
    assert functions_in(source) == ["sin_call0(float a)"]
    assert not nvrtc.resource_usage(source, nvrtc_arch()).serializes_wgmma


def test_a_function_of_the_head_alone_counts_once():
    source = attention_source(lambda score, b, h, i, j: score + 0.7 ** (h + 1.0) * (j - i))
    assert "power(" in source
    assert functions_in(source) == []


def test_producer_warps_inline_what_consumers_call():
    x = apply("sin", symbol("x", DataType.Float))
    uses = (Effect("use", (x,)),) * (outlining.CROWDED_INLINE_BUDGET // CODE_SIZES["sin"].fp32 + 1)
    body = (*uses, Effect("setmaxnreg_dec<24>"), Effect("produce", (x,)))
    kernel = Kernel(Schedule((), ""), body, {}, is_tile_program=True)
    source = printer.print_kernel(kernel, signature_of(kernel), "kernel", "", wide_indices=False).source
    assert "use(sin_call0(x));" in source
    assert "produce(sin(x));" in source


@pytest.mark.parametrize(("length", "pragma"), [(64, "unroll"), (2051, "unroll 8")])
@on_gpu_backends
def test_a_long_axis_is_unrolled_in_part(backend, length, pragma):
    inputs = backend.move_all([x := torch.randn(32, length)])
    with backend.define() as fd:
        source = fd.from_pytorch(*inputs)
        fd.add_output(result := ops.exp(source))
        source.cache_after()
        result.axis(0).parallelize(ParallelType.block_x)
        result.axis(1).parallelize(ParallelType.unroll)
        fd.sched.parallelize_like(result)
    assert set(re.findall("#pragma (.*)", source_of(fd, inputs, manual=True))) == {pragma}
    close(*fd.manual_execute(inputs), x.double().exp())
