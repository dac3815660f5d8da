"""Matmuls of few rows, which stream their weight, on ragged sizes and against FP64."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from lowering.programs.matmuls import BF16, matrix
from lowering.programs.quantized_weights import FORMATS, check_every_code, linear, padded
from support import close, long, need_shared_memory, nvrtc_arch, target_gpu

import fusion
from fusion.backends.cuda import nvrtc
from fusion.scheduler import gemv

pytestmark = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)


@pytest.fixture
def run(backend):
    """Compiles a function, checks its kernels, and gives its result. `run.sources` then has their sources."""

    def call(function, *inputs, kernels=("gemv",)):
        torch.compiler.reset()
        moved = backend.move_all(inputs)
        report = fusion.explain(function, *moved, backend=backend.name)
        assert (tuple(each.scheduler for each in report.kernels), report.fallbacks) == (kernels, ()), str(report)
        call.sources = "".join(each.source for each in report.kernels)
        options = {"backend": backend.name, "strict": True}
        return torch.compile(function, backend="fusion", options=options, fullgraph=True, dynamic=False)(*moved)

    return call


def force(monkeypatch, **changes):
    choose = gemv.choose
    monkeypatch.setattr(gemv, "choose", lambda *given: dataclasses.replace(choose(*given), **changes))


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [
        (3, 37, 584, BF16),
        long(1, 1, 8, BF16),
        long(1, 64, 1024, torch.float16),
        long(8, 130, 72, BF16),
        long(9, 17, 200, torch.float16),
        long(16, 33, 4096, BF16),
    ],
)
def test_sizes_and_types(run, m, n, k, dtype):
    need_shared_memory(2 * m * k // 1024 + 32)
    x, w, bias = matrix(m, k, dtype=dtype), matrix(n, k, dtype=dtype), matrix(1, n, dtype=dtype)[0]
    close(run(F.linear, x, w, bias), F.linear(x.double(), w.double(), bias.double()))


@pytest.mark.parametrize(("k_warps", "stages", "ctas"), [(2, 3, 2), long(8, 1, 3), long(1, 2, 1), long(4, 5, 5)])
def test_a_ring_runs_on_across_tiles(run, monkeypatch, k_warps, stages, ctas):
    force(
        monkeypatch,
        warps=8,
        k_warps=k_warps,
        stages=stages if target_gpu().shared_bytes > 200 << 10 else min(stages, 2),
        early_stages=1,
        ctas=ctas,
        tiles_per_epilogue=min(k_warps, 2),
    )

    def gated(x, gate, up):
        return torch.maximum(F.linear(x, gate), F.linear(x, up))

    inputs = matrix(2, 328), matrix(293, 328), matrix(293, 328)
    close(run(gated, *inputs), gated(*(x.double() for x in inputs)))


@pytest.mark.parametrize("name", [name if name in ("int4", "e4m3") else long(name) for name in FORMATS])
@pytest.mark.parametrize("dtype", [BF16, long(torch.float16)], ids=str)
def test_formats(run, monkeypatch, name, dtype):
    force(monkeypatch, warps=8, k_warps=4, stages=2, early_stages=1, ctas=1)
    x, weight = matrix(2, 1440, dtype=dtype), FORMATS[name].tensors(39, 1440)
    close(run(linear(name), x, *weight), linear(name)(x.double(), *weight))
    if dtype is BF16:
        assert ("multiply_add_pairs" in run.sources) == ("int" in name)


@pytest.mark.long
def test_pairs_of_weights_have_the_bits_of_eager(run):
    """Each row of the identity picks one weight. Zero points that are no integers make every op round."""
    w, _, _ = FORMATS["int4"].tensors(40, 32)
    weight = w, *torch.randn(2, 40, 1).to(BF16)
    for first in (0, 16):
        x = torch.eye(32, dtype=BF16)[first : first + 16]
        assert run(linear("int4"), x, *weight).cpu().equal(linear("int4")(x, *weight))


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_code_has_its_value(run, dtype):
    check_every_code(run, dtype)


@pytest.mark.long
def test_the_padding_of_k_adds_nothing_even_if_a_zero_code_is_infinite(run):
    x, w = matrix(3, 48), padded(2 ** torch.randint(4, (9, 48), dtype=torch.int8))
    close(run(lambda x, w: F.linear(x, 1 / w.to(BF16)), x, w), x.double() @ (1 / w.double()).T)


@pytest.mark.long
@pytest.mark.parametrize(
    "layout", [lambda x: x.T.contiguous().T, lambda x: F.pad(x, (1, 0))[:, 1:], lambda x: x[:1].expand(5, -1)]
)
def test_any_layout_of_the_rows(run, layout):
    x, w = layout(matrix(5, 136)), matrix(20, 136)
    close(run(F.linear, x, w), x.double() @ w.double().T)


@pytest.mark.parametrize(("dtype", "places"), [(BF16, [1]), long(BF16, [0, 1, 2]), long(torch.uint8, [0, 1, 2, 3])])
def test_a_single_scale_may_lie_anywhere_in_its_word(backend, dtype, places):
    def scaled(x, w, scale):
        return F.linear(x, w.to(x.dtype) * scale.to(x.dtype))

    x, (w, _), scales = matrix(3, 64), FORMATS["int8"].tensors(24, 64), torch.tensor([1, 2, 4, 8], dtype=dtype)
    compiled = torch.compile(scaled, backend="fusion", options={"backend": backend.name, "strict": True})
    *moved, all_scales = backend.move_all([x, w, scales])
    for place in places:
        close(compiled(*moved, all_scales[place]), scaled(x.double(), w, scales[place]))


def test_a_weight_that_passes_through_an_integer_is_truncated(run):
    def truncated(x, w):
        return F.linear(x, ((w.to(x.dtype) * 0.25).int() + 3).to(x.dtype) * 0.5)

    x, (w, _) = matrix(3, 64), FORMATS["int8"].tensors(24, 64)
    close(run(truncated, x, w), truncated(x.double(), w))


@pytest.mark.parametrize(
    ("a", "b", "streams"),
    [
        ((4096, 8, 8), (4096, 8, 8), False),
        long((1 << 20, 16), (16, 16), False),
        long((1024, 1, 64), (1024, 512, 64), True),
        long((16, 2048), (128256, 2048), True),
    ],
)
def test_many_small_tiles_do_not_stream(backend, a, b, streams):
    torch.compiler.reset()
    with torch._subclasses.FakeTensorMode():
        inputs = torch.empty(a, dtype=BF16), torch.empty(b, dtype=BF16)
    report = fusion.explain(lambda a, b: a @ b.mT, *inputs, backend="cuda")
    assert ("gemv" in [each.scheduler for each in report.kernels]) == streams


@pytest.mark.long
def test_a_batch_of_weights(run):
    x, w = matrix(2, 144, batch=(3,)), matrix(70, 144, batch=(3,))
    close(run(lambda x, w: x @ w.mT, x, w), x.double() @ w.double().mT)


def test_siblings_share_a_launch(run):
    def project(x, *weights):
        return [F.linear(x, w.to(x.dtype)) for w in weights]

    x, weights = matrix(1, 256), [matrix(64, 256), matrix(16, 256), FORMATS["int8"].tensors(24, 256)[0]]
    for ours, exact in zip(run(project, x, *weights), project(x.double(), *weights), strict=True):
        close(ours, exact)


@pytest.mark.long
@pytest.mark.parametrize(("tokens", "launches"), [(2, 1), (16, 2)])
def test_many_experts_do_not_take_the_sms_of_a_large_sibling(backend, tokens, launches):
    def both(x, experts, shared, chosen):
        x = F.rms_norm(x, (1024,))
        return torch.einsum("ti,taoi->tao", x, experts[chosen]), F.linear(x, shared)

    torch.compiler.reset()
    with torch._subclasses.FakeTensorMode():
        inputs = [torch.empty(shape, dtype=BF16) for shape in ((tokens, 1024), (64, 512, 1024), (16384, 1024))]
        chosen = torch.empty(tokens, 9, dtype=torch.int64)
    assert len(fusion.explain(both, *inputs, chosen, backend="cuda").kernels) == launches


@pytest.mark.long
def test_the_weight_counts_among_the_bytes_that_a_launch_moves(backend):
    torch.compiler.reset()
    report = fusion.explain(F.linear, matrix(1, 64), matrix(24, 64), backend="cuda")
    assert f"moving {2 * (64 + 24 * 64 + 24):,} bytes" in str(report)


@pytest.mark.long
@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("name", ["int8", "int8 groups", "e4m3", "int4", "mxfp4"])
def test_real_sizes_do_not_spill(backend, name, rows):
    """Only MXFP4, whose formula takes a dozen integer ops for each weight, may spill a few registers."""
    need_shared_memory(8 * rows + 64)

    def gated(x, *tensors):
        gate, up = (linear(name)(x, *tensors[n::2]) for n in range(2))
        return F.silu(gate) * up

    torch.compiler.reset()
    with torch._subclasses.FakeTensorMode():
        weights = [x for each in zip(*(FORMATS[name].tensors(14336, 4096) for _ in range(2))) for x in each]
        x = torch.empty(rows, 4096, dtype=BF16)
    (kernel,) = fusion.explain(gated, x, *weights, backend="cuda").kernels
    assert kernel.scheduler == "gemv"
    assert nvrtc.resource_usage(kernel.source, nvrtc_arch()).spill_bytes <= (64 if name == "mxfp4" else 0)
