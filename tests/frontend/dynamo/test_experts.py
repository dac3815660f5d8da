"""Mixtures of experts as model code writes them: tokens are sorted by expert, multiplied in groups, and combined."""

import pytest
import torch
from frontend.dynamo.against_eager import agree, check, compiled, on_kernel_backends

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


SCATTERS = [put_rows, add_rows, scatter_rows, unsort, unsort_by_inverse, unsort_by_sorting]


@pytest.mark.parametrize("backend", ["aten"], indirect=True)
@pytest.mark.parametrize("scatter", SCATTERS)
def test_a_scatter_by_a_permutation_adds_in_a_fixed_order(backend, scatter):
    def function(x, keys, rows):
        return scatter(x, keys.argsort(), rows)

    check(backend, function, *routing(5))
    report = fusion.explain(function, *routing(5), backend="cuda")
    assert report.kernels and not any("atomic" in kernel.source for kernel in report.kernels)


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
    ],
    ids=["repeats", "more rows", "a part", "scaled", "one column"],
)
def test_scatters_that_only_resemble_a_permutation(backend, scatter):
    check(backend, lambda x, keys, rows: scatter(x, keys.argsort(), rows), *routing(5))
