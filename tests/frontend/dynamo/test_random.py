"""Random values are not eager's bits, so these test what must hold for any bits."""

import functools

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import compiled, on_all_backends, on_kernel_backends
from torch.utils.checkpoint import checkpoint

import fusion


def ones(backend, *shape):
    return torch.ones(shape, device=backend.device, requires_grad=True)


@on_all_backends
def test_dropout_has_its_rate_repeats_by_seed_and_has_one_mask_in_both_passes(backend):
    dropout, x = compiled(backend, lambda x: F.dropout(x, 0.25)), ones(backend, 200, 200)
    torch.manual_seed(1)
    first, second = dropout(x), dropout(x)
    torch.manual_seed(1)
    assert torch.equal(dropout(x), first) and torch.equal(dropout(x), second)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(0.25**2, abs=0.006)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


@on_kernel_backends
def test_a_broadcast_mask_is_drawn_once(backend):
    x = ones(backend, 64, 1)
    y = compiled(backend, lambda x: F.dropout(x, 0.5) * torch.ones(64, 4096, device=x.device))(x)
    assert (y == y[:, :1]).all() and y.unique().tolist() == [0, 2]
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y.sum(1, keepdim=True))


@on_kernel_backends
def test_equal_layers_have_masks_of_their_own(backend):
    def layers(x, identity):
        return [F.dropout(x, 0.5) @ identity for _ in range(4)] + [F.dropout(x, 0.5) for _ in range(2)]

    results = compiled(backend, layers)(ones(backend, 64, 64), torch.eye(64, device=backend.device))
    correlations = torch.stack(results).flatten(1).corrcoef().triu(1)
    assert correlations.abs().max() < 0.08


@on_kernel_backends
@pytest.mark.parametrize("trains", [False, True])
def test_equal_draws_are_not_merged(backend, trains):
    def differences(x):
        heads = x.view(1, 1, 16, 16)
        draws = (
            lambda: torch.rand_like(x),
            lambda: torch.randn_like(x),
            lambda: torch.randint_like(x, 100),
            lambda: torch.empty_like(x).uniform_(),
            lambda: torch.empty_like(x).normal_(),
            lambda: torch.empty_like(x).exponential_(),
            lambda: F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5).view(-1),
        )
        return [x * (draw() - draw()) for draw in draws]

    results = compiled(backend, differences)(ones(backend, 256).requires_grad_(trains))
    assert [bool(each.any()) for each in results] == [True] * 7


@on_kernel_backends
def test_a_random_value_is_the_same_on_both_sides_of_a_matmul(backend):
    def difference(x, identity):
        noise = torch.randn_like(x)
        return (noise * 2) @ identity - noise * 2, noise > 0

    x, identity = torch.empty(32, 32, device=backend.device), torch.eye(32, device=backend.device)
    zeros, signs = compiled(backend, difference)(x, identity)
    assert not zeros.any() and 0.4 < signs.float().mean() < 0.6


@on_kernel_backends
def test_noise_is_the_same_in_both_passes(backend):
    x = ones(backend, 256)
    y = compiled(backend, lambda x: x * torch.randn_like(x) * torch.empty_like(x).uniform_(1, 2))(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)


@on_kernel_backends
def test_a_checkpoint_recomputes_the_same_mask(backend):
    def layer(x, identity):
        return F.dropout(x @ identity, 0.5) @ identity

    def layers(x, identity):
        return checkpoint(layer, checkpoint(layer, x, identity, use_reentrant=False), identity, use_reentrant=False)

    ours, x, identity = compiled(backend, layers), ones(backend, 64, 64), torch.eye(64, device=backend.device)
    first, second = ours(x, identity), ours(x, identity)
    assert not torch.equal(first, second)
    for y in (first, second):
        assert (y != 0).float().mean().item() == pytest.approx(0.25, abs=0.04)
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def noisy_block(x, identity):
    early, late = F.dropout(x.sin(), 0.3), torch.randn_like(x) * torch.empty_like(x).uniform_(1, 2)
    in_aten = torch.randint_like(x, 1, 9) * torch.bernoulli(torch.full_like(x, 0.8))
    return (late * F.dropout(x @ identity, 0.5) + early * in_aten).tanh()


PLANS = {
    "without_gradients": lambda run: torch.no_grad()(run(noisy_block)),
    "checkpoint_inside": lambda run: run(lambda *given: checkpoint(noisy_block, *given, use_reentrant=False)),
    "checkpoint_outside": lambda run: functools.partial(checkpoint, run(noisy_block), use_reentrant=True),
    "some_budget": lambda run: torch._functorch.config.patch(activation_memory_budget=0.3)(run(noisy_block)),
    "no_budget": lambda run: torch._functorch.config.patch(activation_memory_budget=0)(run(noisy_block)),
    "dynamic_shapes": lambda run: run(noisy_block, dynamic=True),
}


def two_steps(backend, function):
    """The results and any gradients. The second step shows whether the first left the generator as it should."""
    torch.manual_seed(3)
    found = []
    for _ in range(2):
        x = ones(backend, 24, 32)
        y = function(x, torch.eye(32, device=backend.device))
        if y.requires_grad:
            y.sum().backward()
        found.append((y.detach().clone(), None if x.grad is None else x.grad.clone()))
    return found


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("plan", PLANS)
def test_no_plan_changes_a_draw(backend, plan):
    expected = two_steps(backend, compiled(backend, noisy_block))
    torch.compiler.reset()
    found = two_steps(backend, PLANS[plan](functools.partial(compiled, backend)))
    for (y, gradient), (expected_y, expected_gradient) in zip(found, expected):
        torch.testing.assert_close(y, expected_y)
        if plan != "without_gradients":
            torch.testing.assert_close(gradient, expected_gradient)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_cuda_graphs_change_no_draw(backend, checkpointed):
    def block(x, identity):
        heads = noisy_block(x, identity).view(1, 1, 24, 32)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)

    def wrapped(*given):
        return checkpoint(block, *given, use_reentrant=False) if checkpointed else block(*given)

    expected = two_steps(backend, compiled(backend, block))
    torch.testing.assert_close(two_steps(backend, compiled(backend, wrapped)), expected)
    recorded = torch.compile(wrapped, backend="fusion", options={"strict": True, "cuda_graphs": True})
    for _ in range(3):
        torch.testing.assert_close(two_steps(backend, recorded), expected)


def test_a_backward_pass_that_draws_takes_its_own_numbers():
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + torch.rand_like(x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient + torch.rand(64)

    run, x = torch.compile(Noisy.apply, backend="fusion", fullgraph=True), torch.zeros(64, requires_grad=True)
    y = run(x)
    after_training = torch.rand(4)
    first, second = (torch.autograd.grad(y.sum(), x, retain_graph=True)[0] - 1 for _ in range(2))
    assert not torch.allclose(first, second) and not torch.allclose(first, y)
    torch.manual_seed(0)
    with torch.no_grad():
        assert run(x).equal(y) and torch.rand(4).equal(after_training)


def test_equal_layers_with_dropout_share_one_plan():
    def layers(x, identity):
        for _ in range(3):
            x = F.dropout(x @ identity, 0.5)
        return x

    report = fusion.explain(layers, torch.ones(8, 8), torch.eye(8), backend="cpu")
    assert str(report).count("region 0 again") == 2 and {each.op for each in report.fallbacks} == {"aten.mm.default"}


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.bernoulli(x - 2),
        lambda x: x.clone().bernoulli_(x * torch.nan),
        lambda x: x.clone().bernoulli_(1.5),
        lambda x: x.clone().uniform_(2, 1),
        lambda x: x.half().uniform_(0, 1e6),
    ],
)
def test_parameters_that_eager_refuses(draw):
    for run in (draw, torch.compile(draw, backend="fusion", options={"strict": True})):
        with pytest.raises(RuntimeError):
            run(torch.ones(3))


@on_kernel_backends
def test_integers_are_uniform_over_any_range_and_are_those_of_aten(backend):
    """A remainder of 64 bits would favour the first values of the long ranges, and a scaled one every third value."""
    ranges = [(-3, 3), (0, 3 << 30), (5, 5 + (3 << 61)), (-(3 << 61), 3 << 61)]

    def draw(x):
        return torch.stack([torch.randint_like(x, *bounds) for bounds in ranges])

    x = torch.empty(6000, dtype=torch.int64, device=backend.device)
    assert not fusion.explain(draw, x, backend=backend.name).fallbacks
    torch.manual_seed(1)
    drawn = compiled(backend, draw)(x)
    torch.manual_seed(1)
    assert torch.equal(drawn, torch.compile(draw, backend="fusion", options={"backend": "aten"})(x))
    for (low, high), values in zip(ranges, drawn.tolist(), strict=True):
        for thirds in ([3 * (each - low) // (high - low) for each in values], [each % 3 for each in values]):
            assert torch.tensor(thirds).bincount().tolist() == pytest.approx([2000] * 3, abs=150)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_range_of_integers_may_vary_and_must_fit_its_type(backend):
    draw = compiled(backend, lambda high: torch.randint(2, high, (500,), dtype=torch.int32), dynamic=True)
    assert [draw(high).unique().tolist() for high in (5, 9)] == [[2, 3, 4], [*range(2, 9)]]
    for high in (2, 2**31 + 1):
        with pytest.raises(RuntimeError):
            draw(high)
