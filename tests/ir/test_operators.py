"""The operators of `Tensor` and the plain functions, against the same formulas in torch."""

import pytest
import torch

from fusion.backends.aten import evaluate_graph
from fusion.ir import DataType, Graph, Output
from fusion.ir.evaluate import Evaluator
from fusion.ir.functions import ceil_div, clamp, eq, mean, reduce_max, rsqrt, trunc_div, where
from fusion.ir.passes.verify import verify
from fusion.ir.scalar import as_index
from fusion.ir.tensor import Input


def declared(x):
    return Input((), tuple(map(as_index, x.shape)), DataType.from_torch(x.dtype), tuple(range(x.dim())))


def evaluated(formula, *arguments):
    inputs = tuple(map(declared, arguments))
    graph = verify(Graph(inputs, (Output(formula(*inputs)),)))
    return evaluate_graph(graph, arguments, Evaluator(), torch.device("cpu"))[0]


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: (a + b) * (a - b) / (2 + abs(b)) ** 2,
        lambda a, b: (1 - a) * 3 + 2 * -b + 1 / a,
        lambda a, b: ((a < b) & (a >= 0)) | (~(b > 0.5) ^ (a <= -1)),
    ],
)
def test_float_operators_broadcast_as_in_torch(formula):
    a, b = torch.randn(3, 1, 5), torch.randn(4, 1)
    torch.testing.assert_close(evaluated(formula, a, b), formula(a, b))


def test_integer_operators():
    def formula(a, b):
        return ((a << 3) | (b & 7)) ^ (~a >> 1)

    a, b = torch.randint(-99, 99, (2, 50), dtype=torch.int32)
    assert torch.equal(evaluated(formula, a, b), formula(a, b))
    assert torch.equal(evaluated(lambda a: trunc_div(a, 7), a), torch.div(a, 7, rounding_mode="trunc"))
    assert torch.equal(evaluated(lambda a: ceil_div(abs(a), 7), a), (a.abs() / 7).ceil().int())


def test_functions_read_like_their_formula():
    x, weight = torch.randn(4, 9), torch.randn(9)
    norm = evaluated(lambda x, weight: x * rsqrt(mean(x * x, -1, keepdim=True) + 1e-3) * weight, x, weight)
    torch.testing.assert_close(norm, torch.nn.functional.rms_norm(x, [9], weight, 1e-3))
    chosen = evaluated(lambda x: where(eq(x, reduce_max(x, 0)), 9, clamp(x, -1, 0.5)), x)
    assert torch.equal(chosen, torch.where(x == x.amax(0), 9, x.clamp(-1, 0.5)))


def test_an_extent_takes_the_type_of_the_tensor_on_either_side():
    x = torch.randn(4, 9)
    assert torch.equal(evaluated(lambda x: x.shape[0] - x / x.shape[1], x), 4 - x / 9)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, n: x + n, "not promoted"),
        (lambda x, n: n * 0.5, "would be truncated"),
        (lambda x, n: n / 2, "divides floats"),
        (lambda x, n: x == 0, "compares nodes"),
        (lambda x, n: x != 0.5, "compares nodes"),
        (lambda x, n: where(x == x, x, 0), "Python bool"),
        (lambda x, n: (x > 0) & (n == n), "Python bool"),
        (lambda x, n: x if x > 0 else -x, "no truth value"),
        (lambda x, n: 0 < x < 1, "no truth value"),
        (lambda x, n: max(x, -x), "no truth value"),
        (lambda x, n: where(x > 0, 1, 0), "for its type"),
    ],
)
def test_mistakes_raise(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake(declared(torch.ones(3)), declared(torch.arange(3)))


def test_nodes_are_keys_by_identity():
    x = declared(torch.ones(3))
    first, second = x + 1, x + 1
    assert len({first, second, first}) == 2
    assert [x, first, second].index(second) == 2
