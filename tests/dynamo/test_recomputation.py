"""A value that is computed twice has the same bits both times, so it still equals its own maximum."""

import pytest
import torch
import torch.nn.functional as F
from dynamo.against_eager import check, compiled, explained
from torch.utils.checkpoint import checkpoint

on_generating_backends = pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)


def distances(a, b):
    return (a[:, None] - b[None]).square().sum(-1)


SCORES = {
    "short_sum": (distances, (40, 3), (50, 3)),
    "short_mean": (lambda a, b: (a[:, None] * b[None]).mean(-1).exp(), (30, 3), (50, 3)),
    "running_sum": (lambda a, b: (a * b).cumsum(0), (70, 33), (70, 33)),
    "shared_product": (lambda a, b: (a * b + 0.3) * (a * b).cos(), (64, 67), (64, 67)),
    "library_function": (lambda a, b: a.tanh() + b.abs().log().sin(), (64, 5), (64, 5)),
    "checkpointed_sum": (lambda a, b: checkpoint(distances, a, b, use_reentrant=False), (20, 37), (30, 37)),
}


@on_generating_backends
@pytest.mark.parametrize("name", SCORES)
def test_the_gradient_finds_the_extreme_that_the_forward_pass_saved(backend, name):
    score, *shapes = SCORES[name]
    check(backend, lambda a, b: score(a, b).amin(1), *(torch.randn(shape, requires_grad=True) for shape in shapes))


@on_generating_backends
def test_a_memory_budget_does_not_part_a_sum_from_its_extreme(backend):
    a, b = torch.randn(40, 19, requires_grad=True), torch.randn(50, 19, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0.2):
        check(backend, lambda a, b: distances(a, b).amin(1).sin(), a, b)


@on_generating_backends
def test_an_approximation_is_the_same_in_both_passes(backend):
    """Only the backward pass has an FP32 result that needs the sigmoid, and would compute it exactly."""

    def pooled(x, scale):
        return F.silu(x * scale).half().amax(1)

    x = torch.randn(2048, 48, device=backend.device)
    scale = torch.ones(2048, 1, device=backend.device, requires_grad=True)
    (gradient,) = torch.autograd.grad(compiled(backend, pooled)(x, scale).sum(), scale)
    assert gradient.isfinite().all()


@on_generating_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_value_is_the_same_on_both_sides_of_a_library_call(backend, dtype):
    def above_third(a, b):
        scores = F.gelu(a * b + 0.3) * 1.7 + b
        return scores >= scores.topk(3).values[:, -1:], scores.sort().values

    a, b = torch.randn(2, 200, 21, dtype=dtype, device=backend.device)
    chosen, ordered = compiled(backend, above_third)(a, b)
    assert chosen.sum(1).equal((ordered >= ordered[:, -3:-2]).sum(1))


@on_generating_backends
def test_a_masked_softmax_is_recomputed_from_the_same_scores(backend):
    """An FMA in one pass alone would move these scores by whole units."""
    x, mask = torch.randn(16, 70) * 1e9, torch.full((16, 70), -1e9)
    check(backend, lambda x, mask: (x * 0.3 + mask).log_softmax(-1).exp(), x.requires_grad_(), mask)


@on_generating_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_loop_of_a_kernel_gives_a_function_the_same_bits(backend, dtype):
    def positions(x):
        return [y.argmax(1) for y in (x.sigmoid(), x.erf(), x.abs() ** 0.7, x.atan(), x.abs().log1p())]

    check(backend, positions, torch.randn(2, 5, 15, 15, dtype=dtype))


@on_generating_backends
def test_equal_products_cancel(backend):
    x = torch.randn(1000, device=backend.device)
    assert not compiled(backend, lambda a, b: a * a - b * b)(x, x.clone()).any()


@on_generating_backends
def test_a_power_is_pinned_as_the_product_that_it_becomes(backend):
    """Only the backward pass has a second use for the square, and would not fuse it into the addition."""
    x = torch.randn(64, 67, requires_grad=True)
    check(backend, lambda x: ((square := x**2) + 0.3).amax(1) + x.sum(1) * square.detach().exp()[:, 0], x)


@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
def test_a_prefetch_checks_no_index(backend):
    """Positions are computed, so the address of a later row needs no load. Past the last row it is out of range."""

    def normalised(table, x):
        return F.layer_norm(hidden := x + table[torch.arange(len(x), device=x.device)], x.shape[1:]), hidden

    table, x = torch.randn(2, 700, 2048)
    assert "prefetch(" in explained(backend, normalised, table, x).kernels[0].source
    check(backend, normalised, table, x)
