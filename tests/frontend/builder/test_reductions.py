import math

import pytest
import torch

from fusion import DataType, ops


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dims", [[-1], [0], [2, 0]], ids=str)
def test_reductions_of_floats(check, dims, dtype):
    def product(x):
        for dim in dims:
            x = x.prod(dim, keepdim=True)
        return x

    cases = {
        "sum": (lambda x: ops.sum(x, dims), lambda x: x.sum(dims)),
        "prod": (lambda x: ops.prod(x, dims, True), product),
        "max": (lambda x: ops.max(x, dims=dims, keepdim=True), lambda x: x.amax(dims, keepdim=True)),
        "min": (lambda x: ops.min(arg=x, dims=dims), lambda x: x.amin(dims)),
    }
    x = torch.randn(3, 5, 7).to(dtype)
    x[0, 1, 2], x[1, 2, 3], x[2, 3, 4] = math.nan, math.inf, -math.inf
    check(cases, x)


def test_the_three_forms(check):
    cases = {
        "all": (ops.sum, torch.sum),
        "all, with a dtype": (lambda x: ops.sum(x, DataType.Int), lambda x: x.long().sum()),
        "one dim": (lambda x: ops.sum(x, 1, True), lambda x: x.sum(1, keepdim=True)),
        "one dim, by name": (lambda x: ops.sum(x, dim=-1, dtype=DataType.Double), lambda x: x.sum(-1)),
    }
    check(cases, torch.randn(6, 9) * 4, scale=4)


def test_integers_and_bools_add_up_in_64_bits(check):
    cases = {
        "sum": (lambda x: ops.sum(x, 1), lambda x: x.sum(1)),
        "max": (lambda x: ops.max(x, 1), lambda x: x.amax(1)),
        "count": (lambda x: ops.sum(ops.gt(x, 2**30), 1), lambda x: (x > 2**30).sum(1)),
        "all": (lambda x: ops.min(ops.gt(x, 2**28), 1), lambda x: (x > 2**28).all(1)),
        "var": (lambda x: ops.var(x, [1]), lambda x: x.double().var(1)),
    }
    check(cases, torch.randint(0, 2**31 - 1, (6, 9), dtype=torch.int32))


def test_reducing_nothing_gives_the_identity(backend, define):
    x = torch.empty(2, 0)
    fd = define(lambda x: [op(x, 1) for op in (ops.sum, ops.prod, ops.max, ops.min)], x)
    assert [out.tolist() for out in backend.run(fd, [x])] == [[0, 0], [1, 1], [-math.inf] * 2, [math.inf] * 2]


def test_a_0d_tensor_is_copied(check):
    cases = {
        "sum": (lambda x: ops.sum(x, [0]), torch.clone),
        "max": (lambda x: ops.max(x, -1, keepdim=True), torch.clone),
        "var": (lambda x: ops.var(x, [0], 0), torch.zeros_like),
    }
    check(cases, torch.tensor(2.5))


def test_an_expanded_dim_counts_in_full(check):
    check({"sum": (lambda x: ops.sum(x, 1), lambda x: x.sum(1))}, torch.randn(4, 1).expand(4, 6))


@pytest.mark.parametrize("dims", [[1], [0, 1]], ids=str)
def test_statistics(check, dims):
    def count(x):
        return torch.ones_like(x, dtype=torch.int64).sum(dims)

    cases = {
        "var": (lambda x: ops.var(x, dims), lambda x: x.var(dims)),
        "biased var": (lambda x: ops.var_mean(x, dims, 0, True)[0], lambda x: x.var(dims, correction=0, keepdim=True)),
        "mean": (lambda x: ops.var_mean(x, dims, 0, True)[1], lambda x: x.mean(dims, keepdim=True)),
        "welford's mean": (lambda x: ops.welford(x, dims)[0], lambda x: x.mean(dims)),
        "welford's squares": (lambda x: ops.welford(x, dims)[1], lambda x: x.var(dims, correction=0) * count(x)),
        "welford's count": (lambda x: ops.welford(x, dims)[2], count),
    }
    # A large mean ruins a variance that is taken in one pass.
    check(cases, torch.randn(5, 37) + 300)


def test_too_large_a_correction_gives_infinity(backend, define):
    x = torch.tensor([1.0, 2.0])
    assert backend.run(define(lambda x: [ops.var(x, [0], correction=3)], x), [x])[0].item() == math.inf
