import math

import pytest
import torch
import torch.nn.functional as F
from support import close

from fusion import ops


@pytest.mark.parametrize("dim", [0, -1])
def test_gather_and_scatter(check, dim):
    def scatter_number(x, index, src):
        return ops.scatter(x, index, ops.add(2, 0.5), dim)

    cases = {
        "gather": (lambda x, index, src: ops.gather(x, index, dim), lambda x, index, src: x.gather(dim, index)),
        "scatter": (lambda x, index, src: ops.scatter(x, index, src, dim), lambda x, *rest: x.scatter(dim, *rest)),
        "scatter a scalar": (scatter_number, lambda x, index, src: x.scatter(dim, index, 2.5)),
    }
    distinct = torch.rand(6, 7).argsort(dim)[:4, :3].contiguous()
    check(cases, torch.randn(6, 7), distinct, torch.randn(5, 4))


def test_take_along_axis_broadcasts_and_wraps(check):
    cases = {"take": (lambda x, i: ops.take_along_axis(x, i, 1), lambda x, i: x.take_along_dim(i % x.size(1), 1))}
    check(cases, torch.randn(1, 5, 4), torch.randint(-5, 5, (3, 7, 1)))


def test_index_select(check):
    def full_rank(x, index, one):
        return ops.index_select(x, ops.broadcast(index, [True, False, True]), 1)

    cases = {
        "outer": (lambda x, index, one: ops.index_select(x, index, 0), lambda x, index, one: x[index]),
        "inner": (lambda x, index, one: ops.index_select(x, index, -1), lambda x, index, one: x[..., index]),
        "0-d": (lambda x, index, one: ops.index_select(x, one, 1), lambda x, index, one: x[:, one, None]),
        "full rank": (full_rank, lambda x, index, one: x[:, index]),
    }
    check(cases, torch.randn(4, 5, 6), torch.randint(0, 4, (9,), dtype=torch.int32), torch.tensor(3))


def test_select_wraps(check):
    cases = {
        "scalar": (lambda x, n, t: ops.select(x, n, 0), lambda x, n, t: x[n]),
        "tensor": (lambda x, n, t: ops.select(x, t, -1), lambda x, n, t: x[:, t]),
        "constant": (lambda x, n, t: ops.select(x, ops.neg(2), 1), lambda x, n, t: x[:, -2]),
    }
    x = torch.randn(4, 5)
    check(cases, x, 2, torch.tensor(-5), also=[(x, -1, torch.tensor(4))])


@pytest.mark.parametrize(("max_norm", "norm_type"), [(None, None), (2.5, None), (5.0, 1.0), (1.5, math.inf)])
def test_embedding(backend, max_norm, norm_type):
    positions, weight = torch.randint(0, 11, (3, 4)), torch.randn(11, 8).half()
    with backend.define() as fd:
        handles = fd.from_pytorch(positions), fd.from_pytorch(weight)
        options = [None if value is None else fd.define_scalar(value) for value in (2, max_norm, norm_type)]
        fd.add_output(ops.embedding_fwd(*handles, *options))
    (out,) = backend.run(fd, [positions, weight])
    assert out.dtype == torch.float16
    close(out, F.embedding(positions, weight.double(), 2, max_norm, norm_type or 2.0))


@pytest.mark.parametrize(
    ("left", "right"),
    [((5,), (5,)), ((5,), (2, 5, 3)), ((4, 5), (5,)), ((4, 5), (5, 3)), ((2, 1, 4, 5), (3, 5, 6))],
    ids=str,
)
def test_matmul(check, left, right):
    a, b = torch.randn(left), torch.randn(right)
    check({"matmul": (ops.matmul, torch.matmul)}, a, b, scale=1)


@pytest.mark.parametrize(
    ("left", "right"), [((5,), (2, 5, 3)), ((4, 5), (5,)), ((2, 1, 4, 5), (3, 5, 6)), ((5,), (5,))], ids=str
)
def test_matmul_knows_its_shape(fd, left, right):
    product = ops.matmul(fd.define_tensor(left), fd.define_tensor(right))
    assert str(product) == f"Float{list((torch.empty(left) @ torch.empty(right)).shape)}"


def test_linear(check):
    cases = {
        "with a bias": (ops.linear, F.linear),
        "then more": (lambda x, w, b: ops.relu(ops.linear(x, w)), lambda x, w, b: F.linear(x, w).relu()),
    }
    check(cases, torch.randn(2, 4, 5), torch.randn(3, 5), torch.randn(3), scale=1)


def test_linear_with_a_stack_of_weights(check):
    cases = {
        "with a bias": (ops.linear, lambda x, w, b: x @ w.mT[:, None] + b[:, None, None]),
        "without": (lambda x, w, b: ops.linear(x, w), lambda x, w, b: x @ w.mT[:, None]),
    }
    check(cases, torch.randn(2, 4, 5), torch.randn(6, 3, 5), torch.randn(6, 3), scale=1)
