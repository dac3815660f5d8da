"""What fuses into matmuls of few rows: norms before them, writes of caches after them, and the choice of experts."""

import pytest
import torch
import torch.nn.functional as F
from lowering.programs.matmuls import BF16, define, matrix
from support import long, need_shared_memory

import fusion
from fusion import DataType, ops

on_both = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
WIDTH, HEADS, HEAD_DIM, EXPERTS = 64, 2, 16, 5


def near(actual, expected):
    """Compares with FP64, allowing for a few roundings to BF16 on the way."""
    scale = expected.abs().max().item()
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=scale / 50)


def launches(function, *inputs, **options):
    torch.compiler.reset()
    report = fusion.explain(function, *inputs, backend="cuda", **options)
    assert report.fallbacks == (), str(report)
    return [each.scheduler for each in report.kernels]


@pytest.fixture
def check(backend):
    """Checks a function's launches, its results, and what it leaves in its inputs."""

    def call(function, *inputs, kernels=("gemv",)):
        assert launches(function, *inputs) == list(kernels)
        exact = [x.double() if x.is_floating_point() else x for x in inputs]
        moved, options = backend.move_all(inputs), {"backend": backend.name, "strict": True}
        results = torch.compile(function, backend="fusion", options=options, fullgraph=True, dynamic=False)(*moved)
        for actual, expected in zip((*results, *moved), (*function(*exact), *exact), strict=True):
            near(actual, expected.double())

    return call


def normal(*shape):
    return torch.randn(shape, dtype=BF16)


def weight(*shape):
    return normal(*shape) / shape[-1] ** 0.5


def rms_norm(x, gain):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def heads(x):
    return x.unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)


def rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def index_copy(cache, positions, x):
    cache.index_copy_(2, positions, x)


def index_put(cache, positions, x):
    cache[:, :, positions] = x


@on_both
@pytest.mark.parametrize(
    ("write", "batch", "tokens"), [(index_copy, 2, 1), long(index_put, 1, 1), long(index_put, 2, 3)]
)
def test_a_norm_and_qkv_with_rope_and_the_writes_of_the_caches_are_one_launch(check, write, batch, tokens):
    def project(x, gain, wq, wk, wv, cos, sin, keys, values, positions):
        x = rms_norm(x, gain)
        q, k, v = (heads(F.linear(x, w)) for w in (wq, wk, wv))
        write(keys, positions, rope(k, cos, sin))
        write(values, positions, v)
        return (rope(q, cos, sin),)

    weights = [weight(count * HEAD_DIM, WIDTH) for count in (2 * HEADS, HEADS, HEADS)]
    tables, caches = ([normal(*shape) for _ in range(2)] for shape in ((tokens, HEAD_DIM), (batch, HEADS, 9, HEAD_DIM)))
    check(project, normal(batch, tokens, WIDTH), normal(WIDTH), *weights, *tables, *caches, torch.randperm(9)[:tokens])


def normed_key(key, gain, cos, sin, cache, positions):
    index_copy(cache, positions, rope(rms_norm(key, gain), cos, sin))
    return ()


def key_inputs():
    tables = normal(3, HEAD_DIM), normal(3, HEAD_DIM)
    return (
        normal(2, HEADS, 3, HEAD_DIM),
        normal(HEAD_DIM),
        *tables,
        normal(2, HEADS, 9, HEAD_DIM),
        torch.randperm(9)[:3],
    )


@on_both
def test_the_norm_of_a_key_writes_its_cache(check):
    check(normed_key, *key_inputs(), kernels=["inner"])


def test_on_a_cpu_one_thread_writes_the_cache_after_the_norm():
    report = fusion.explain(normed_key, *key_inputs(), backend="cpu")
    assert [each.scheduler for each in report.kernels][-2:] == ["inner", "pointwise"]


@on_both
def test_the_tables_of_rope_are_one_launch(check):
    def tables(frequencies, position):
        angles = (frequencies[None, :, None] @ (position + 1)[None, None].to(frequencies.dtype)).mT
        angles = torch.cat([angles, angles], -1)
        return angles.cos(), angles.sin()

    check(tables, torch.rand(8), torch.tensor([5]), kernels=["pointwise"])


def test_a_scatter_that_adds_runs_by_itself():
    def add(x, w, total, positions):
        return total.index_add_(0, positions, F.linear(x, w).float())

    inputs = normal(2, WIDTH), weight(32, WIDTH), torch.zeros(9, 32), torch.tensor([1, 1])
    assert launches(add, *inputs) == ["gemv", "pointwise"]


def mlp(x, attended, wo, gain, gate, up, down):
    x = x + F.linear(attended, wo)
    normed = rms_norm(x, gain)
    return (x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down),)


def mlp_inputs(rows, width=WIDTH):
    weights = weight(width, width), normal(width), weight(48, width), weight(48, width), weight(width, 48)
    return normal(rows, width), normal(rows, width), *weights


@on_both
def test_residuals_and_gates_stay_epilogues_and_the_norm_between_them_is_a_prologue(check):
    check(mlp, *mlp_inputs(3), kernels=["gemv"] * 3)


@on_both
@pytest.mark.long
@pytest.mark.parametrize(
    "before",
    [
        lambda x, gain, bias: F.layer_norm(x, (WIDTH,), gain, bias),
        lambda x, gain, bias: F.rms_norm(x, (WIDTH,), gain),
        lambda x, gain, bias: x.softmax(-1),
        lambda x, gain, bias: x * gain + bias,
    ],
    ids=["layer norm", "rms norm", "softmax", "affine"],
)
def test_prologues(check, before):
    inputs = normal(5, WIDTH) + 1, normal(WIDTH), normal(WIDTH)
    check(lambda w, *given: (F.linear(before(*given), w),), weight(24, WIDTH), *inputs)


STORED = {
    "it is returned": lambda x, gain, w: (normed := rms_norm(x, gain), F.linear(normed, w)),
    "it reduces the columns": lambda x, gain, w: (F.linear(x - x.mean(0), w),),
    "it is transposed": lambda x, gain, w: (F.linear(rms_norm(x, gain).T, w),),
}


@on_both
@pytest.mark.long
@pytest.mark.parametrize("case", STORED)
def test_other_work_is_stored(backend, case):
    inputs = normal(16, 16), normal(16), weight(24, 16)
    assert launches(STORED[case], *inputs)[1:] == ["gemv"]
    compiled = torch.compile(STORED[case], backend="fusion", options={"backend": backend.name, "strict": True})
    near(compiled(*backend.move_all(inputs))[-1], STORED[case](*(x.double() for x in inputs))[-1])


def test_rows_that_every_cta_would_take_long_to_normalise_are_stored():
    need_shared_memory(128)
    assert launches(mlp, *mlp_inputs(16, 2048)) == ["gemv", "inner", "gemv", "gemv"]


@on_both
@pytest.mark.long
def test_a_prologue_reads_an_input_before_the_graph_overwrites_it(backend):
    def step(x, gain, w):
        return x.copy_(F.linear(rms_norm(x, gain), w))

    inputs = normal(2, WIDTH), normal(WIDTH), weight(WIDTH, WIDTH)
    expected = step(*(x.double() for x in inputs))
    near(torch.compile(step, backend="fusion", options={"backend": backend.name})(*backend.move_all(inputs)), expected)


def test_nothing_streams_under_batch_invariance():
    assert "gemv" not in launches(mlp, *mlp_inputs(1), matmul="fusion", batch_invariant=True)


@on_both
def test_the_builder_gets_a_prologue_too(backend):
    def program(x, w):
        wide = ops.cast(x, DataType.Float)
        factor = ops.rsqrt(ops.sum(ops.mul(wide, wide), [1], keepdim=True))
        return [ops.linear(ops.cast(ops.mul(wide, factor), DataType.BFloat16), w)]

    x, w = normal(1, WIDTH), matrix(24, WIDTH)
    moved = backend.move_all([x, w])
    definition = define(program, moved, backend=backend.name, matmul="auto")
    assert [each.scheduler for each in definition.explain(moved).kernels] == ["gemv"]
    near(definition.execute(moved)[0], F.linear(F.normalize(x.double()), w.double()))


def experts_by_einsum(x, chosen, gate, up, down):
    hidden = F.silu(torch.einsum("ti,taoi->tao", x, gate[chosen])) * torch.einsum("ti,taoi->tao", x, up[chosen])
    return (torch.einsum("tao,taio->tai", hidden, down[chosen]),)


def experts_by_bmm(x, chosen, gate_up, down):
    x, chosen = x.repeat_interleave(chosen.size(1), 0), chosen.flatten().clamp(0, EXPERTS - 1)
    gate, up = torch.bmm(gate_up[chosen], x.unsqueeze(-1)).squeeze(-1).chunk(2, -1)
    return (torch.bmm(down[chosen], (F.silu(gate) * up).unsqueeze(-1)),)


@on_both
@pytest.mark.parametrize("tokens", [long(1), 3])
@pytest.mark.parametrize("experts", [long(experts_by_einsum), experts_by_bmm])
def test_experts_are_read_where_they_lie(check, experts, tokens):
    first = [(24, WIDTH)] * 2 if experts is experts_by_einsum else [(48, WIDTH)]
    weights = [weight(EXPERTS, *shape) for shape in (*first, (WIDTH, 24))]
    check(experts, normal(tokens, WIDTH), torch.randint(-EXPERTS, EXPERTS, (tokens, 2)), *weights, kernels=["gemv"] * 2)


@on_both
@pytest.mark.long
@pytest.mark.parametrize(
    "picked",
    [
        lambda chosen, codes, scales: codes[chosen].to(scales.dtype) * scales[chosen],
        lambda chosen, codes, scales: (codes.to(scales.dtype) * scales)[chosen],
    ],
    ids=["picked first", "dequantised first"],
)
def test_quantised_experts(check, picked):
    codes, scales = torch.randint(-128, 128, (EXPERTS, 24, WIDTH), dtype=torch.int8), normal(EXPERTS, 24, 1)
    inputs = normal(3, WIDTH), torch.randint(EXPERTS, (3, 2)), codes, scales
    check(lambda x, *given: (torch.einsum("ti,taoi->tao", x, picked(*given)),), *inputs)


@on_both
@pytest.mark.long
def test_a_router_and_its_experts_share_a_norm_in_every_layer(check):
    def layers(x, chosen, gain, router, gate_up, down):
        for _ in range(2):
            normed = rms_norm(x, gain)
            (each,), shares = experts_by_bmm(normed, chosen, gate_up, down), F.linear(normed, router).sigmoid()
            x = x + (each.view(-1, 2, WIDTH) * shares[..., None]).sum(1)
        return (x,)

    weights = normal(WIDTH), weight(2, WIDTH), weight(EXPERTS, 48, WIDTH), weight(EXPERTS, WIDTH, 24)
    inputs = normal(2, WIDTH), torch.randint(EXPERTS, (2, 2)), *weights
    check(layers, *inputs, kernels=["gemv", "gemv", "gemv", "pointwise"] * 2)
