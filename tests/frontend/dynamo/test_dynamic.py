"""Sizes and numbers that change from call to call, or that depend on data."""

import models
import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import agree, check, compiled, on_all_backends, on_kernel_backends, trained


def no_recompiles():
    return torch.compiler.set_stance("fail_on_recompile")


def layer(x, weight):
    batch, length, width = x.shape
    hidden = F.layer_norm(x.reshape(batch * length, width) @ weight, [width]).view(batch, length, width)
    return (hidden[:, 1:] * hidden[:, :-1]).softmax(1).transpose(0, 1) / length


@on_all_backends
@pytest.mark.parametrize("trains", [False, True])
def test_all_sizes_are_dynamic(backend, trains):
    ours = compiled(backend, layer, dynamic=True)

    def compare(batch, length):
        agree(backend, ours, layer, torch.randn(batch, length, 8, requires_grad=trains), torch.randn(8, 8))

    compare(3, 5)
    with no_recompiles():
        compare(2, 7)
        compare(4, 4)


@on_kernel_backends
def test_a_marked_dim_is_dynamic_from_the_first_call(backend):
    def centre(x):
        return torch.cat([x - x.mean(0), x[-1:]])

    ours, x = compiled(backend, centre), torch.randn(5, 8, device=backend.device)
    torch._dynamo.mark_dynamic(x, 0)
    torch.testing.assert_close(ours(x), centre(x))
    with no_recompiles():
        agree(backend, ours, centre, torch.randn(11, 8))


@on_kernel_backends
def test_a_size_becomes_dynamic_once_it_changes(backend):
    def loss(logits, labels):
        return F.cross_entropy(logits * 2, labels)

    ours = compiled(backend, loss)
    for rows in (3, 5):
        agree(backend, ours, loss, trained(rows, 8), torch.randint(8, (rows,)))
    with no_recompiles():
        agree(backend, ours, loss, trained(12, 8), torch.randint(8, (12,)))


@on_kernel_backends
def test_a_long_row_that_is_both_stored_and_averaged(backend):
    def smoothed(logits):
        scores = logits.log_softmax(1)
        return scores, scores.mean(1)

    check(backend, smoothed, torch.randn(6, 66_000), dynamic=True)


@on_kernel_backends
def test_arithmetic_on_sizes(backend):
    def sized(x):
        n = x.shape[0]
        halves = x[: n // 2], x[n // 2 :], x[::3], F.pad(x, (0, -n % 4)).view(-1, 4)
        numbers = x * n**-0.5, x + (n - 20), x * (n % 3), torch.arange(n - 1, -1, -2, device=x.device), x * max(n, 12)
        return torch.cat([each.flatten() for each in (*halves, *numbers)]), n * 2, n / 4

    ours = compiled(backend, sized, dynamic=True)
    for n in (10, 13, 27):
        agree(backend, ours, sized, torch.randn(n))


@on_kernel_backends
def test_dynamic_strides(backend):
    def scale(x):
        return x * 2, (x + 1).t(), x.unsqueeze(1).exp()

    ours = compiled(backend, scale, dynamic=True)
    for x in (torch.randn(5, 9)[:, 2:8], torch.randn(4, 20)[:, 1:8], torch.randn(7, 3).t(), torch.randn(4, 5).t()):
        agree(backend, ours, scale, x)


@on_kernel_backends
def test_a_cache_is_written_at_a_changing_position(backend):
    def append(cache, new, at):
        cache[:, at : at + new.shape[1]] = new
        return cache[:, : at + new.shape[1]].sum(1), cache[:, at - 9] * 2

    ours = compiled(backend, append)
    for at, length in ((2, 3), (5, 2), (7, 4)):
        agree(backend, ours, append, torch.randn(2, 16, 4), torch.randn(2, length, 4), at)


@on_all_backends
def test_python_numbers_that_vary(backend):
    def step(x, rate, count):
        return x * rate + count, x.clamp(max=rate), x / (1 - rate**count)

    ours = compiled(backend, step)
    for rate, count in ((0.5, 2), (0.25, 3), (0.125, 4), (0.1, 5)):
        agree(backend, ours, step, trained(6), rate, count)


@on_kernel_backends
def test_a_learning_rate_schedule_does_not_recompile(backend):
    def step(x, rate):
        return x - rate * x.sign()

    ours = compiled(backend, step)
    for rate in (0.5, 0.25):
        agree(backend, ours, step, torch.randn(6), rate)
    with no_recompiles():
        agree(backend, ours, step, torch.randn(6), 1e-3)


@on_all_backends
@pytest.mark.parametrize("trains", [False, True])
def test_a_size_that_depends_on_data(backend, trains):
    def positives(x):
        chosen = x[x[:, 0] > 0].exp()
        return chosen * 2, chosen.sum(0) + chosen.shape[0], torch.cat([chosen, x]).t() + 1

    ours = compiled(backend, positives)
    for signs in ([1, -1, 1, 1], [-1, -1, -1, 1], [-1] * 4):
        x = torch.rand(4, 3) * torch.tensor(signs)[:, None]
        agree(backend, ours, positives, x.requires_grad_(trains))


@on_kernel_backends
def test_items(backend):
    def use(x, count):
        n, top, flag = (count + 1).item(), x.max().item(), (x.sum() > 0).item()
        torch._check(n >= 0)
        torch._check(n <= x.shape[0])
        return x[:n] * 2, torch.ones(n, 2, device=x.device) * n, x / top, x * flag, n, top

    ours = compiled(backend, use)
    for count in (3, 0, -1):
        agree(backend, ours, use, torch.randn(6), torch.tensor(count))
    with pytest.raises(RuntimeError, match="<= 6"):
        ours(torch.randn(6, device=backend.device), torch.tensor(9, device=backend.device))


@on_kernel_backends
def test_tokens_are_routed_to_experts(backend):
    """One expert gets no token, and so a gradient of zero."""

    def experts(x, weights, choices):
        y = torch.zeros_like(x)
        for number, weight in enumerate(weights):
            (rows,) = torch.where(choices == number)
            y = y.index_add(0, rows, (x[rows] @ weight).relu())
        return y

    check(backend, experts, trained(5, 4), trained(2, 4, 4), torch.ones(5, dtype=torch.int64))


@on_kernel_backends
def test_a_jagged_tensor(backend):
    x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(5, 8)], layout=torch.jagged, device=backend.device)
    torch.testing.assert_close(compiled(backend, lambda x: x.sin() * 2)(x).unbind(), (x.sin() * 2).unbind())


@on_kernel_backends
def test_generation_with_a_growing_cache(backend):
    model = models.llama(layers=1)[0].to(backend.device).eval()
    prompt = torch.randint(3, models.VOCABULARY, (2, 5), device=backend.device)
    settings = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **settings)
    model.forward = compiled(backend, model.forward)
    actual = model.generate(prompt, **settings)
    torch.testing.assert_close(actual.logits, expected.logits)
