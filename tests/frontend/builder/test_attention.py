import math

import pytest
import torch

from fusion import DataType, ops
from fusion.ir.extern import attention as in_aten

pytestmark = pytest.mark.parametrize("backend", ["aten", "cpu", "replay", "cuda", "nvfuser"], indirect=True)


def operands(batch=(2,), keys=7):
    return [torch.randn(*batch, 3, length, 8).bfloat16() for length in (5, keys, keys)]


def attention(q, k, v, addend=0.0, scale=8**-0.5):
    scores = q.double() @ k.double().mT * scale + addend
    return scores.softmax(-1) @ v.double(), scores.logsumexp(-1)


def causal(keys):
    return torch.full((5, keys), -math.inf).triu(1)


def near(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=3e-2, atol=3e-2)


@pytest.mark.parametrize(("batch", "keys"), [((2,), 5), ((2, 2), 5), ((2,), 3), ((2,), 7)])
def test_both_passes_with_run_time_options(backend, define, batch, keys):
    """Whatever the lengths, a causal mask lets the first query see only the first key."""

    def program(q, k, v, gradient, is_causal, scale):
        output, sums, seed, offset = ops.sdpfa_fwd(q, k, v, is_causal=is_causal, scale=scale)
        gradients = ops.sdpfa_bwd(gradient, q, k, v, output, sums, None, is_causal, seed, offset, scale)
        return output, sums, *gradients, seed, offset

    *tensors, gradient = *operands(batch, keys), operands(batch)[0]
    fd = define(program, *tensors, gradient, True, 1.0)
    for is_causal, scale in ((True, 0.5), (False, 0.25)):
        *results, seed, offset = backend.run(fd, [*tensors, gradient, is_causal, scale])
        wide = [x.double().requires_grad_() for x in tensors]
        output, sums = attention(*wide, causal(keys) if is_causal else 0.0, scale)
        expected = output, sums, *torch.autograd.grad(output, wide, gradient.double())
        for pair in zip(results, expected, strict=True):
            near(*pair)
        assert [x.dtype for x in results] == [torch.bfloat16, torch.float32, *[torch.bfloat16] * 3]
        assert (seed.dtype, seed.shape, offset.dtype, offset.shape) == (torch.uint64, (2,), torch.uint64, ())


def test_a_bias_a_mask_and_causality_together(backend, define):
    inputs = [*operands(), torch.randn(2, 1, 5, 7).bfloat16(), torch.rand(1, 3, 5, 7) < 0.7]
    inputs[-1][..., 0] = True
    fd = define(lambda *handles: ops.sdpfa_fwd(*handles, is_causal=True)[:1], *inputs)
    addend = inputs[3].double().where(inputs[4], -math.inf) + causal(7)
    near(*backend.run(fd, inputs), attention(*inputs[:3], addend)[0])


@pytest.mark.parametrize("batch", [(2,), (2, 2)])
def test_a_mask_is_applied_to_one_chunk_of_queries_at_a_time(backend, define, batch, monkeypatch):
    monkeypatch.setattr(in_aten, "MAX_SCORES", 1)
    monkeypatch.setattr(in_aten, "MIN_QUERIES", 2)
    *tensors, is_real = *operands(batch), torch.rand(*batch[:-1], 1, 1, 1, 7) < 0.7
    is_real[..., 0] = True
    fd = define(lambda q, k, v, mask: ops.sdpfa_fwd(q, k, v, mask=mask, is_causal=True)[:1], *tensors, is_real)
    near(*backend.run(fd, [*tensors, is_real]), attention(*tensors, causal(7).where(is_real, -math.inf))[0])


def test_causal_dropout_needs_no_more_queries_than_keys(backend, define):
    inputs = operands(keys=3)
    fd = define(lambda *handles: ops.sdpfa_fwd(*handles, dropout_p=0.5, is_causal=True)[:1], *inputs)
    with pytest.raises(RuntimeError, match="no more queries than keys, but there are 5 and 3"):
        backend.run(fd, inputs)


def test_no_keys_and_no_batch(backend):
    with backend.define() as fd:
        handles = [fd.define_tensor([-1] * 4, dtype=DataType.BFloat16) for _ in range(3)]
        fd.add_output(ops.sdpfa_fwd(*handles)[0])
    assert backend.run(fd, operands(keys=0))[0].equal(torch.zeros(2, 3, 5, 8).bfloat16())
    assert backend.run(fd, operands(batch=(0,)))[0].shape == (0, 3, 5, 8)
    with pytest.raises(
        RuntimeError, match="sdpfa_fwd: input 2 has size 6 in dim 2, but input 1 fixed that extent to 7"
    ):
        backend.run(fd, [*operands()[:2], operands(keys=6)[2]])


def both_results(q, k, v):
    output, logsumexp, *_ = ops.sdpfa_fwd(q, k, v)
    return ops.neg(logsumexp), output


def in_aten_alone(backend, inputs):
    with backend.define(matmul="aten") as fd:
        for result in both_results(*(fd.define_tensor([-1] * 4, dtype=DataType.BFloat16) for _ in inputs)):
            fd.add_output(result)
    return fd


def test_all_the_results_come_from_one_call(backend):
    inputs = operands()
    fd = in_aten_alone(backend, inputs)
    backend.run(fd, inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        negated, output = backend.run(fd, inputs)
    assert sum(event.name.startswith("aten::_scaled_dot_product_flash") for event in profile.events()) == 1
    for pair in zip((output, -negated), attention(*inputs, 0.0), strict=True):
        near(*pair)


def test_a_call_with_several_results_is_one_step_of_the_plan(backend):
    inputs = operands()
    report = in_aten_alone(backend, inputs).explain(inputs, backend="cuda")
    assert [line for line in report.plan if "aten" in line] == ["x3, x4 = aten sdpfa_fwd(x0, x1, x2)"]
