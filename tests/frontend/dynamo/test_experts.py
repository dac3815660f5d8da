"""Mixtures of experts as model code writes them: tokens are sorted by expert, multiplied in groups, and combined."""

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import agree, check, compiled, copies, explained, on_kernel_backends
from scaled import grouped
from torch.utils.checkpoint import checkpoint

import fusion


def put_rows(x, order, rows):
    return x.index_put((order // 3,), rows, accumulate=True)


def add_rows(x, order, rows):
    return x.index_add(0, torch.div(order, 3, rounding_mode="floor").int(), rows)


def scatter_rows(x, order, rows):
    return x.scatter_add(0, (order // 3).view(-1, 1).expand_as(rows), rows)


def unsort(x, order, rows):
    return torch.empty_like(rows).index_copy(0, order, rows * x[order // 3])


def unsort_by_inverse(x, order, rows):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=order.device)
    return (rows * x[order // 3])[inverse]


def unsort_by_sorting(x, order, rows):
    return rows[order.argsort()] + rows[order.argsort(descending=True)]


def routing(tokens):
    return (
        torch.randn(tokens, 8, requires_grad=True),
        torch.randperm(3 * tokens),
        torch.randn(3 * tokens, 8).requires_grad_(),
    )


SCATTERS = [put_rows, scatter_rows, unsort_by_inverse]
SCATTERS += [pytest.param(each, marks=pytest.mark.long) for each in (add_rows, unsort, unsort_by_sorting)]


@pytest.mark.parametrize("backend", ["aten"], indirect=True)
@pytest.mark.parametrize("scatter", SCATTERS)
def test_a_scatter_by_a_permutation_adds_in_a_fixed_order(backend, scatter):
    def function(x, keys, rows):
        return scatter(x, keys.argsort(), rows)

    check(backend, function, *routing(5))
    report = fusion.explain(function, *routing(5), backend="cuda")
    assert report.kernels and not any("atomic" in kernel.source for kernel in report.kernels)


@pytest.mark.long
@on_kernel_backends
def test_a_scatter_by_a_permutation_of_any_length(backend):
    def function(x, keys, rows):
        return put_rows(x, keys.argsort(), rows)

    ours = compiled(backend, function, dynamic=True)
    for tokens in (5, 7):
        agree(backend, ours, function, *routing(tokens))


@pytest.mark.parametrize("backend", ["aten"], indirect=True)
@pytest.mark.parametrize(
    "scatter",
    [
        lambda x, order, rows: put_rows(x, order % 7, rows),
        lambda x, order, rows: put_rows(torch.cat([x, x]), order, rows),
        lambda x, order, rows: put_rows(x, order[:12], rows[:12]),
        lambda x, order, rows: x.index_add(0, order // 3, rows, alpha=2),
        lambda x, order, rows: x.scatter_add(0, (order // 3)[:, None], rows[:, :1].clone()),
        lambda x, order, rows: (square := rows @ rows.T).scatter_add(0, order.expand_as(square), square),
    ],
    ids=["repeats", "more rows", "a part", "scaled", "one column", "by columns"],
)
def test_scatters_that_only_resemble_a_permutation(backend, scatter):
    check(backend, lambda x, keys, rows: scatter(x, keys.argsort(), rows), *routing(5))


def experts(x, choices, weights, up, down, multiply=F.grouped_mm):
    """Each token goes to two of the experts, as in `transformers`. A choice past the last expert is dropped."""
    ids, order = choices.flatten().sort()
    ends = (ids[:, None] <= torch.arange(len(up), device=x.device)).sum(0, dtype=torch.int32)
    dropped = (ids >= len(up))[:, None]
    gate, value = multiply(x[order // 2].masked_fill(dropped, 0), up.mT, offs=ends).masked_fill(dropped, 0).chunk(2, 1)
    y = multiply(F.silu(gate) * value, down.mT, offs=ends).masked_fill(dropped, 0) * weights.flatten()[order][:, None]
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=x.device)
    return y[inverse].view(len(x), 2, -1).sum(1)


def layer(tokens, inner=64):
    def normal(*shape):
        return (torch.randn(shape) / shape[-1] ** 0.5 * 4).bfloat16().requires_grad_()

    choices = torch.tensor([0, 2, 3, 4])[torch.randint(4, (tokens, 2))]  # Expert 1 gets no token, and 4 is none.
    return normal(tokens, 72), choices, normal(tokens, 2), normal(4, 2 * inner, 72), normal(4, 72, inner)


def expect_the_layer(backend, ours, tokens, inner=64):
    given, dy = layer(tokens, inner), torch.randn(tokens, 72).bfloat16()
    exact = [x.detach().double().requires_grad_() if x.requires_grad else x for x in given]
    given = copies(given, backend.device)
    results = ours(*given), experts(*exact, multiply=lambda a, b, offs: grouped(a, b, offs))
    actual, expected = (
        (y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], dy.to(y)))
        for y, inputs in zip(results, (given, exact))
    )
    for found, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(found.double().cpu(), wanted, rtol=0, atol=0.02 * wanted.abs().max().item())


def checkpointed(*arguments):
    return checkpoint(experts, *arguments, use_reentrant=False)


def gathers(kernel):
    return kernel.scheduler == "matmul" and kernel._lowered.schedule.problem.gathers


def expect_no_copies(report):
    """Four of the six matmuls gather, and one of those also sums the gradient of the router's weights."""
    kernels = [kernel for kernel in report.kernels if kernel.scheduler == "matmul"]
    gathering = [kernel.name for kernel in kernels if gathers(kernel)]
    assert len(gathering) == len(kernels) - 2 >= 4 and sum("sum" in name for name in gathering) == 1
    assert not any("atomic" in kernel.source for kernel in report.kernels)


@on_kernel_backends
def test_a_layer_of_experts_trains(backend):
    expect_the_layer(backend, compiled(backend, experts), 90)
    expect_no_copies(explained(backend, experts, *layer(90)))


@pytest.mark.long
@on_kernel_backends
def test_a_layer_of_experts_trains_on_any_number_of_tokens(backend):
    ours = compiled(backend, experts, dynamic=True)
    for tokens in (90, 75):
        expect_the_layer(backend, ours, tokens)


@pytest.mark.long
@on_kernel_backends
def test_wide_experts_read_copies_of_their_tokens(backend):
    expect_the_layer(backend, compiled(backend, experts), 90, inner=320)
    assert not any(map(gathers, explained(backend, experts, *layer(90, inner=320)).kernels))


@pytest.mark.long
@on_kernel_backends
def test_a_checkpointed_layer_of_experts_trains(backend):
    expect_the_layer(backend, compiled(backend, checkpointed), 90)
    expect_no_copies(explained(backend, checkpointed, *layer(90)))


@pytest.mark.long
@on_kernel_backends
@pytest.mark.parametrize("case", ["rows are returned", "result is returned", "negative indices", "summed"])
def test_experts_whose_intermediates_matter(backend, case):
    def function(x, index, weights, stack, ends):
        rows = x[index - len(x) * (case == "negative indices")]
        y = F.grouped_mm(rows, stack, offs=ends)
        if case == "summed":  # The gradient of a sum is expanded.
            return (y * weights).sum(0) / 8
        return y * weights, *{"rows are returned": [rows], "result is returned": [y]}.get(case, [])

    def whole(*shape):
        return torch.randint(-1, 2, shape).bfloat16().requires_grad_()

    ends = torch.tensor([16, 48], dtype=torch.int32)
    check(backend, function, whole(9, 16), torch.randint(9, (48,)), whole(48, 1), whole(2, 16, 8), ends)


@pytest.mark.parametrize("backend", ["aten"], indirect=True)
@pytest.mark.parametrize("choices", [256, 257])
def test_the_choices_of_a_router_are_sorted_in_a_narrow_type(backend, choices):
    def function(scores):
        return scores.topk(2).indices.flatten().sort(stable=True, descending=True)

    scores = torch.randn(20, choices)
    scores[3, -1] = 9
    with torch.profiler.profile(record_shapes=True) as profile:
        compiled(backend, function)(scores)
    last = [event for event in profile.events() if event.name == "aten::sort"][-1]
    assert last.input_dtypes[0] != "long int"
    check(backend, function, scores)
