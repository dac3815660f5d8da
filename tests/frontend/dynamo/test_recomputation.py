"""A value that is computed twice has the same bits both times, so it still equals its own maximum."""

import functools

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import check, compiled, explained
from torch.utils.checkpoint import checkpoint

on_generating_backends = pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)


def distances(a, b):
    return (a[:, None] - b[None]).square().sum(-1)


def recomputed(function):
    """Under a checkpoint, the backward pass computes the function again, and still saves what follows it."""
    return functools.partial(checkpoint, function, use_reentrant=False)


SCORES = {
    "short_sum": (distances, (40, 3), (50, 3)),
    "short_mean": (lambda a, b: (a[:, None] * b[None]).mean(-1).exp(), (30, 3), (50, 3)),
    "checkpointed_sum": (recomputed(distances), (20, 5), (30, 5)),
    "library_function": (lambda a, b: a.tanh() + b.abs().log().sin(), (64, 5), (64, 5)),
}


@on_generating_backends
@pytest.mark.parametrize("name", SCORES)
def test_the_gradient_finds_the_extreme_that_the_forward_pass_saved(backend, name):
    score, *shapes = SCORES[name]
    check(backend, lambda a, b: score(a, b).amin(1), *(torch.randn(shape, requires_grad=True) for shape in shapes))


@on_generating_backends
@pytest.mark.parametrize("product", [lambda x: x * x, lambda x: x**2])
def test_a_product_is_rounded_alike_in_both_passes(backend, product):
    """Only the forward pass has a second use for the product, so only the backward pass could contract it."""

    def both(x):
        square = product(x)
        return square + 0.3, square.detach().sum(1)

    def pooled(x):
        scores, total = recomputed(both)(x)
        return scores.amax(1), total

    check(backend, pooled, torch.randn(64, 67, requires_grad=True))


@on_generating_backends
def test_a_memory_budget_does_not_part_a_sum_from_its_extreme(backend):
    a, b = torch.randn(40, 19, requires_grad=True), torch.randn(50, 19, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0.2):
        check(backend, lambda a, b: distances(a, b).amin(1).sin(), a, b)


@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
@pytest.mark.parametrize("budget", [0, 1])
def test_both_passes_put_a_tie_on_the_same_side_of_a_cutoff(backend, budget):
    """The distances in a row have the same terms in different orders, so only their last bits differ."""

    def neighbours(a, b, cutoff, weights):
        return (weights * (distances(a, b) <= cutoff)).sum(1)

    a, b = torch.randn(40, 1).repeat(1, 3), torch.randn(3)[torch.rand(50, 3).argsort()]
    given = [x.to(backend.device) for x in (a, b, distances(a, b)[:, :1].clone(), torch.ones(40, 50))]
    weights = given[-1].requires_grad_()
    run = compiled(backend, (lambda *given: recomputed(neighbours)(*given)) if budget else neighbours)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        counts = run(*given)
    assert torch.autograd.grad(counts.sum(), weights)[0].sum(1).equal(counts)


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_an_approximation_is_the_same_in_both_passes(backend):
    """Only the backward pass has an FP32 result that needs the sigmoid, and would compute it exactly."""

    def pooled(x, scale):
        return recomputed(lambda: (x * scale).sigmoid().half())().amax(1)

    x = torch.randn(100_000, 2, device=backend.device)
    scale = torch.ones(100_000, 1, device=backend.device, requires_grad=True)
    (gradient,) = torch.autograd.grad(compiled(backend, pooled)(x, scale).sum(), scale)
    assert gradient.isfinite().all()


@on_generating_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_value_is_the_same_on_both_sides_of_a_library_call(backend, dtype):
    """The scores are stored for the sort only after one more op, so the comparison computes them again."""

    def above_third(x):
        scores = (square := x * x) + 0.3
        ordered = (-scores).sort().values
        return scores >= -ordered[:, 2:3], ordered, square.sum(1) if dtype is torch.float32 else None

    chosen, ordered, _ = compiled(backend, above_third)(torch.randn(200, 21, dtype=dtype, device=backend.device))
    assert chosen.sum(1).equal((ordered <= ordered[:, 2:3]).sum(1))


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


@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
def test_a_prefetch_checks_no_index(backend):
    """Positions are computed, so the address of a later row needs no load. Past the last row it is out of range."""

    def normalised(table, x):
        return F.layer_norm(hidden := x + table[torch.arange(len(x), device=x.device)], x.shape[1:]), hidden

    table, x = torch.randn(2, 700, 2048)
    assert "prefetch(" in explained(backend, normalised, table, x).kernels[0].source
    check(backend, normalised, table, x)
