"""The builder's attention where generated kernels run it, and the reasons where they do not."""

import contextlib
import math

import pytest
import torch
from attention_cases import assert_close

from fusion import DataType, FusionDefinition, ops

on_kernels = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
DIM = 64


def record(program, inputs, backend=None, **settings):
    """Declares every size but a 1 as known only at run time, the head dim too."""
    with FusionDefinition(backend, **{"matmul": "fusion", **settings}) as fd:
        handles = [
            fd.define_tensor([1 if size == 1 else -1 for size in x.shape], dtype=DataType.from_torch(x.dtype))
            if torch.is_tensor(x)
            else fd.define_scalar(dtype=DataType.Bool if isinstance(x, bool) else DataType.Double)
            for x in inputs
        ]
        for result in program(*handles):
            fd.add_output(result)
    return fd


def heads(*shape, dim=DIM, dtype=torch.bfloat16):
    return torch.randn(*shape, dim).to(dtype)


def reference(q, k, v, addend=0.0, scale=DIM**-0.5):
    scores = q.double() @ k.double().mT * scale + addend
    return scores.softmax(-1).nan_to_num() @ v.double(), scores.logsumexp(-1)


def causal(queries, keys):
    return torch.full((queries, keys), -math.inf).triu(1)


def forward(q, k, v, dropout=None, is_causal=None, scale=None):
    return ops.sdpfa_fwd(q, k, v, None, None, dropout, is_causal, scale)


def backward(gradient, q, k, v, output, sums, seed, offset, dropout=None, is_causal=None, scale=None):
    return ops.sdpfa_bwd(gradient, q, k, v, output, sums, dropout, is_causal, seed, offset, scale)


def described(fd, inputs):
    return fd.explain(inputs, backend="cuda")


def reasons(report):
    return [each.reason for each in report.fallbacks]


@contextlib.contextmanager
def without_determinism():
    torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(True, warn_only=True)


@on_kernels
def test_separate_passes_with_run_time_options_share_their_kernels(backend):
    q, k, v, gradient = (heads(1, length, 2).transpose(1, 2) for length in (140, 150, 150, 140))
    first, second, sources = record(forward, [q, k, v, 0.0, True, 1.0], backend.name), None, set()
    for options in ((0.0, True, 0.2), (0.0, False, -0.1)):
        results = backend.run(first, [q, k, v, *options])
        saved = [gradient, q, k, v, *results, *options]
        second = second or record(backward, saved, backend.name)
        leaves = [x.double().requires_grad_() for x in (q, k, v)]
        output, sums = reference(*leaves, causal(140, 150) if options[1] else 0.0, options[2])
        expected = output.detach(), sums.detach(), *torch.autograd.grad(output, leaves, gradient.double())
        assert_close([*results[:2], *backend.run(second, saved)], expected, q.dtype)
        assert results[0].stride() == q.stride()
        reports = described(first, [q, k, v, *options]), described(second, saved)
        assert not any(map(reasons, reports))
        sources.add(tuple(kernel.source for report in reports for kernel in report.kernels))
    assert len(sources) == 1


@on_kernels
@pytest.mark.parametrize("has_mask", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_bias_and_a_mask_under_two_batch_dims(backend, has_mask):
    inputs = [heads(2, 1, 2, length) for length in (130, 140, 140)]
    bias, mask = torch.randn(1, 1, 1, 130, 140).bfloat16(), torch.arange(140) >= torch.tensor([[3], [129]])
    inputs += [bias, mask.view(2, 1, 1, 1, 140)][: 1 + has_mask]
    fd = record(lambda *handles: ops.sdpfa_fwd(*handles, is_causal=has_mask)[:1], inputs, backend.name)
    addend = (bias + causal(130, 140)).where(inputs[-1], -math.inf) if has_mask else bias
    assert_close(backend.run(fd, inputs), reference(*inputs[:3], addend)[:1], torch.bfloat16)
    assert not reasons(described(fd, inputs))


def grouped(q, k, v, gradient, sums_values=True):
    """A training step in which two query heads share each key head."""
    batch, count, length, dim = k.shape()
    apart = [batch, count, 2, length, dim]
    k, v = (ops.reshape(ops.broadcast_in_dim(x, apart, [0, 1, 3, 4]), [batch, -1, length, dim]) for x in (k, v))
    results = forward(q, k, v, is_causal=True)
    dq, dk, dv = backward(gradient, q, k, v, *results, is_causal=True)
    dk_total, dv_total = (ops.sum(ops.reshape(x, apart), [2]) for x in (dk, dv))
    return results[0], dq, dk_total, dv_total if sums_values else dv


@on_kernels
@pytest.mark.parametrize("sums_values", [True, pytest.param(False, marks=pytest.mark.long)])
def test_repeated_heads_are_not_copied_and_the_kernel_sums_their_gradients(backend, sums_values):
    inputs = [heads(1, count, 130) for count in (4, 2, 2, 4)]
    fd = record(lambda *handles: grouped(*handles, sums_values), inputs, backend.name)
    q, k, v = (x.double().requires_grad_() for x in inputs[:3])
    repeated = [x.repeat_interleave(2, 1) for x in (k, v)]
    output = reference(q, *repeated, causal(130, 130))[0]
    gradients = torch.autograd.grad(output, [q, k, v if sums_values else repeated[1]], inputs[3].double())
    assert_close(backend.run(fd, inputs), [output.detach(), *gradients], torch.bfloat16)
    report = described(fd, inputs)
    assert not reasons(report)
    assert "boundary=True" not in report.graph
    assert any(kernel.scheduler == "outer" for kernel in report.kernels) != sums_values


@on_kernels
def test_a_rows_bits_do_not_depend_on_the_batch(backend):
    """One query and many keys is where a small batch would have its keys split."""
    q, k, v = (heads(3, 2, length) for length in (2, 600, 600))
    fd = record(lambda *handles: forward(*handles)[:2], [q, k, v], backend.name, batch_invariant=True, matmul="auto")
    for whole, alone in zip(backend.run(fd, [q, k, v]), backend.run(fd, [q[1:2], k[1:2], v[1:2]])):
        assert whole[1:2].equal(alone)
    assert not reasons(described(fd, [q, k, v]))


@on_kernels
@pytest.mark.long
def test_the_bits_of_a_rows_gradients_do_not_depend_on_the_batch(backend):
    inputs = [heads(3, count, 300) for count in (4, 2, 2, 4)]
    fd = record(grouped, inputs, backend.name, batch_invariant=True)
    with without_determinism():
        for whole, alone in zip(backend.run(fd, inputs), backend.run(fd, [x[1:2] for x in inputs])):
            assert whole[1:2].equal(alone)


@on_kernels
@pytest.mark.long
def test_a_mask_follows_a_run_time_flag_and_passes_validation(backend):
    def program(q, k, v, mask, is_causal):
        return ops.sdpfa_fwd(q, k, v, mask=mask, is_causal=is_causal)[:1]

    inputs = [*(heads(2, 2, 260, dtype=torch.half) for _ in range(3)), torch.rand(2, 1, 260, 260) < 0.5]
    fd = record(program, [*inputs, True], backend.name)
    for is_causal in (True, False):
        addend = (causal(260, 260) if is_causal else torch.zeros(())).where(inputs[3], -math.inf)
        results = fd.validate(backend.move_all([*inputs, is_causal]))
        assert_close([results[0].cpu()], reference(*inputs[:3], addend)[:1], torch.half)


@on_kernels
def test_empty_operands_need_no_attention_kernel(backend):
    inputs = [heads(2, 2, length) for length in (3, 0, 0)]
    output, sums = backend.run(record(lambda *handles: forward(*handles)[:2], inputs, backend.name), inputs)
    assert output.equal(torch.zeros_like(inputs[0])) and sums.equal(torch.full((2, 2, 3), -math.inf))


def test_heads_are_split_from_any_width_without_a_copy():
    def program(x):
        batch, length, _ = x.shape()
        return forward(*[ops.permute(ops.reshape(x, [batch, length, 2, -1]), [0, 2, 1, 3])] * 3)[:1]

    x = heads(2, 256, dim=2 * DIM)
    report = described(record(program, [x], batch_invariant=True), [x])
    assert len(report.kernels) == 1 and not reasons(report)


def test_the_gradients_follow_torchs_deterministic_setting():
    x, state = heads(1, 2, 256), [torch.zeros(shape, dtype=torch.uint64) for shape in (2, ())]
    inputs = [*[x] * 5, torch.zeros(1, 2, 256), *state]
    fd = record(backward, inputs)
    assert "deterministic=True" in described(fd, inputs).graph
    with without_determinism():
        assert "deterministic=True" not in described(fd, inputs).graph


@pytest.mark.parametrize(
    ("x", "dropout", "settings", "reason"),
    [
        (heads(1, 2, 8, dtype=torch.float32), 0.0, {}, "take BFloat16 and Half, and not Float"),
        (heads(1, 2, 8, dim=12), 0.0, {}, "head dims that are multiples of 8"),
        (heads(1, 2, 8), 0.0, {"matmul": "aten"}, 'matmul="aten" was asked for'),
        (heads(1, 2, 8), 0.5, {}, "the seed and the offset of dropout"),
    ],
)
def test_explain_says_why_aten_runs_both_passes(x, dropout, settings, reason):
    def program(q, k, v, rate):
        return backward(q, q, k, v, *forward(q, k, v, rate), rate)

    inputs = [x, x, x, dropout]
    found = reasons(described(record(program, inputs, **settings), inputs))
    assert len(found) == 2 and all(reason in each for each in found)


def test_a_run_time_dropout_rate_decides_in_each_call():
    x = heads(1, 2, 256)
    fd = record(lambda *handles: forward(*handles)[:1], [x, x, x, 0.0])
    assert [len(reasons(described(fd, [x, x, x, rate]))) for rate in (0.0, 0.1, 0.0)] == [0, 1, 0]
    assert "only NVIDIA GPUs" in reasons(fd.explain([x, x, x, 0.0], backend="cpu"))[0]


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_dropout_has_one_mask_in_both_passes_whatever_their_settings(backend):
    """With the identity as values, the output is the weights that dropout kept."""
    q, k, gradient, v = *(heads(2, 2, DIM) for _ in range(3)), torch.eye(DIM).repeat(2, 2, 1, 1).bfloat16()
    results = backend.run(record(forward, [q, k, v, 0.5], "cuda"), [q, k, v, 0.5])
    saved = [gradient, q, k, v, *results, 0.5]
    d_value = backend.run(record(backward, saved, "cuda", matmul="aten"), saved)[2]
    assert 0.4 < (results[0] == 0).float().mean() < 0.6
    assert_close([d_value], [results[0].double().mT @ gradient.double()], q.dtype)
